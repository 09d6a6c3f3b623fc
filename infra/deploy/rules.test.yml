# promtool test rules rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: a busy system with passing trouble raises nothing
    interval: 1m
    input_series:
      - series: 'up{job="surefill-executor", instance="a"}'
        values: 1x28 0 1
      - series: 'surefill_executor_ready{job="surefill-executor", instance="a"}'
        values: 1x28 0 1
      - series: 'surefill_executor_uncertain{job="surefill-executor", instance="a"}'
        values: 0x28 3 3
      - series: 'surefill_executor_oldest_open_seconds{job="surefill-executor", instance="a"}'
        values: 20x30
      - series: 'surefill_executor_unclaimed{job="surefill-executor", instance="a"}'
        values: 0x29 1
      - series: 'surefill_executor_events_total{job="surefill-executor", instance="a", type="success"}'
        values: 0+600x30
      - series: 'surefill_executor_events_total{job="surefill-executor", instance="a", type="rejected"}'
        values: 0+20x30
      - series: 'surefill_executor_events_total{job="surefill-executor", instance="a", type="corrected"}'
        values: 2x30
      - series: 'surefill_executor_key_balance_wei{job="surefill-executor", instance="a", key="k"}'
        values: 1000000-100x30
      - series: 'surefill_executor_paused{job="surefill-executor", instance="a"}'
        values: 0x20 1x9
      - series: 'surefill_executor_head_block{job="surefill-executor", instance="a"}'
        values: 0+30x30
      - series: 'surefill_executor_open{job="surefill-executor", instance="a", state="pending"}'
        values: 50x30
      - series: 'surefill_executor_webhook_backlog{job="surefill-executor", instance="a", webhook="w"}'
        values: 300x30
      - series: 'surefill_executor_alerts{job="surefill-executor", instance="a"}'
        values: 0x27 1x2
      - series: 'surefill_matcher_active{job="surefill-matcher", instance="m"}'
        values: 1x30
      - series: 'surefill_matcher_active{job="surefill-matcher", instance="standby"}'
        values: 0x30
      - series: 'surefill_executor_alert{job="surefill-executor", instance="a", name="stalled"}'
        values: _x29 1 1
      - series: 'surefill_executor_alert{job="surefill-executor", instance="a", name="unread_history"}'
        values: _x27 1x3
      - series: 'surefill_matcher_wasted_gas_total{job="surefill-matcher", instance="a"}'
        values: 0+50000x30
      - series: 'surefill_matcher_oldest_reservation_seconds{job="surefill-matcher", instance="m"}'
        values: 20x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: an idle chain that makes no blocks raises nothing
    interval: 1m
    input_series:
      - series: 'surefill_executor_head_block{job="surefill-executor", instance="a"}'
        values: 7x30
      - series: 'surefill_executor_open{job="surefill-executor", instance="a", state="pending"}'
        values: 0x30
      - series: 'surefill_executor_events_total{job="surefill-executor", instance="a", type="success"}'
        values: 0x30
      - series: 'surefill_executor_events_total{job="surefill-executor", instance="a", type="rejected"}'
        values: 0x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: services that are down
    interval: 1m
    input_series:
      - series: 'up{job="surefill-executor", instance="a"}'
        values: 1 0x5
      - series: 'surefill_executor_ready{job="surefill-executor", instance="b"}'
        values: 1 0x5
      - series: 'surefill_matcher_active{job="surefill-matcher", instance="m"}'
        values: 1 0x5
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="SurefillDown"}', value: 1}
          - {labels: '{alertname="SurefillNotReady"}', value: 1}
          - {labels: '{alertname="SurefillNoActiveMatcher"}', value: 1}

  - name: a chain that stops, seen by two instances, raises each alert once
    interval: 1m
    input_series:
      - series: 'surefill_executor_head_block{job="surefill-executor", instance="a"}'
        values: 7x10
      - series: 'surefill_executor_open{job="surefill-executor", instance="a", state="pending"}'
        values: 4x10
      - series: 'surefill_executor_uncertain{job="surefill-executor", instance="a"}'
        values: 0 2x9
      - series: 'surefill_executor_uncertain{job="surefill-executor", instance="b"}'
        values: 0 2x9
      - series: 'surefill_executor_oldest_open_seconds{job="surefill-executor", instance="a"}'
        values: 0+60x10
      - series: 'surefill_matcher_oldest_reservation_seconds{job="surefill-matcher", instance="m"}'
        values: 0+60x10
      - series: 'surefill_matcher_alerts{job="surefill-matcher", instance="m"}'
        values: 1x10
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="SurefillChainStalled"}', value: 1}
          - {labels: '{alertname="SurefillUncertain"}', value: 1}
          - {labels: '{alertname="SurefillSettlementOld"}', value: 1}
          - {labels: '{alertname="SurefillReservationOld"}', value: 1}
          - {labels: '{alertname="SurefillOwnAlert"}', value: 1}

  - name: books that may be wrong
    interval: 1m
    input_series:
      - series: 'surefill_executor_unclaimed{job="surefill-executor", instance="a"}'
        values: 0 1x9
      - series: 'surefill_executor_events_total{job="surefill-executor", instance="a", type="corrected"}'
        values: 0x5 1x4
      - series: 'surefill_executor_webhook_backlog{job="surefill-executor", instance="a", webhook="w"}'
        values: 0+5000x10
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="SurefillUnclaimed"}', value: 1}
          - {labels: '{alertname="SurefillCorrected"}', value: 1}
          - {labels: '{alertname="SurefillWebhookBehind"}', value: 1}

  - name: slow trouble
    interval: 1m
    input_series:
      - series: 'surefill_executor_events_total{job="surefill-executor", instance="a", type="success"}'
        values: 0+60x30
      - series: 'surefill_executor_events_total{job="surefill-executor", instance="a", type="reverted"}'
        values: 0+40x30
      - series: 'surefill_executor_key_balance_wei{job="surefill-executor", instance="a", key="k"}'
        values: 1000000-5000x30
      - series: 'surefill_executor_paused{job="surefill-executor", instance="a"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="SurefillManyFailures"}', value: 1}
          - {labels: '{alertname="SurefillKeyRunningDry"}', value: 1}
          - {labels: '{alertname="SurefillPaused"}', value: 1}

  - name: alerts of the services' own that have a rule each
    interval: 1m
    input_series:
      - series: 'surefill_executor_alert{job="surefill-executor", instance="a", name="stalled"}'
        values: 1x10
      - series: 'surefill_executor_alert{job="surefill-executor", instance="a", name="store_went_back"}'
        values: 1x10
      - series: 'surefill_executor_alert{job="surefill-executor", instance="a", name="unread_history"}'
        values: 1x10
      - series: 'surefill_executor_alert{job="surefill-executor", instance="a", name="foreign_transaction"}'
        values: 1x10
      - series: 'surefill_executor_alert{job="surefill-executor", instance="a", name="gas_budget"}'
        values: 1x10
      - series: 'surefill_matcher_halted_markets{job="surefill-matcher", instance="a"}'
        values: 1x9 0
      - series: 'surefill_matcher_wasted_gas_total{job="surefill-matcher", instance="a"}'
        values: 0+2000000x10
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="SurefillStalled"}', value: 1}
          - {labels: '{alertname="SurefillStoreWentBack"}', value: 1}
          - {labels: '{alertname="SurefillHistoryUnread"}', value: 1}
          - {labels: '{alertname="SurefillForeignTransaction"}', value: 1}
          - {labels: '{alertname="SurefillGasBudgetSpent"}', value: 1}
          - {labels: '{alertname="SurefillMarketHalted"}', value: 1}
          - {labels: '{alertname="SurefillGasWasted"}', value: 1}
