# docs/runbook.md has a section for each rule. Every executor reports the whole journal, hence `max`.
groups:
  - name: surefill
    rules:
      - alert: SurefillDown
        expr: up{job=~"surefill-.+"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape a service

      - alert: SurefillNotReady
        expr: surefill_executor_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: An executor has no node, or no store

      - alert: SurefillStalled
        expr: max by (job) (surefill_executor_alert{name="stalled"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Settlements are not moving

      - alert: SurefillStoreWentBack
        expr: max by (job) (surefill_executor_alert{name="store_went_back"}) > 0
        labels: {severity: warning}
        annotations:
          summary: The store may lack recent work

      - alert: SurefillHistoryUnread
        expr: max by (job) (surefill_executor_alert{name="unread_history"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Signing waits for a key's history

      - alert: SurefillForeignTransaction
        expr: max by (job) (surefill_executor_alert{name="foreign_transaction"}) > 0
        labels: {severity: critical}
        annotations:
          summary: Something else has sent from an executor's key

      - alert: SurefillGasBudgetSpent
        expr: max by (job) (surefill_executor_alert{name="gas_budget"}) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls are rejected for their contract's gas budget

      - alert: SurefillUncertain
        expr: max by (job) (surefill_executor_uncertain) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The state of signed settlements cannot be read from the chain

      - alert: SurefillSettlementOld
        expr: max by (job) (surefill_executor_oldest_open_seconds) > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A settlement has been open for over 5 minutes

      - alert: SurefillUnclaimed
        expr: max by (job) (surefill_executor_unclaimed) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Settlements succeeded, and their callers never heard

      - alert: SurefillCorrected
        expr: max by (job) (increase(surefill_executor_events_total{type="corrected"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A settlement ended differently from what was reported

      - alert: SurefillManyFailures
        expr: |
          sum by (job) (rate(surefill_executor_events_total{type=~"reverted|dropped|rejected"}[5m]))
            / sum by (job) (rate(surefill_executor_events_total{type=~"success|reverted|dropped|rejected"}[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of settlements fail

      - alert: SurefillKeyRunningDry
        expr: predict_linear(surefill_executor_key_balance_wei[1h], 6 * 3600) <= 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: At this rate a key is empty within 6 hours

      - alert: SurefillPaused
        expr: max by (job) (surefill_executor_paused) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Signing has been paused for 15 minutes

      - alert: SurefillChainStalled
        expr: |
          max by (job) (changes(surefill_executor_head_block[3m])) == 0
            and max by (job) (surefill_executor_open{state="pending"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Transactions wait, and no block comes

      - alert: SurefillWebhookBehind
        expr: max by (job, webhook) (surefill_executor_webhook_backlog) > 10000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A webhook is over 10,000 events behind

      - alert: SurefillNoActiveMatcher
        expr: max by (job) (surefill_matcher_active) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Every matcher is on standby

      - alert: SurefillReservationOld
        expr: max by (job) (surefill_matcher_oldest_reservation_seconds) > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A pair has been reserved for over 5 minutes

      - alert: SurefillMarketHalted
        # A halt expires after a minute and is then found again, so the gauge has short gaps.
        expr: max by (job) (max_over_time(surefill_matcher_halted_markets[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: One error fails every trade in a market

      - alert: SurefillGasWasted
        expr: max by (job) (increase(surefill_matcher_wasted_gas_total[1h])) > 1e7
        labels: {severity: warning}
        annotations:
          summary: Failed matches have wasted over 10 million gas in an hour

      - alert: SurefillOwnAlert
        expr: surefill_executor_alerts > 0 or surefill_matcher_alerts > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A service has raised an alert of its own
