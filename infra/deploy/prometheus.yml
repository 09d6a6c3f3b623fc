global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

# The rules and the dashboard know the services by these job names.
scrape_configs:
  - job_name: surefill-executor
    authorization: {credentials_file: /run/secrets/api_token}
    static_configs: [{targets: ["executor:8081"]}]
  - job_name: surefill-matcher
    authorization: {credentials_file: /run/secrets/api_token}
    static_configs: [{targets: ["matcher:8080"]}]
