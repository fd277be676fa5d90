# Prometheus alert rules for a server that `probes serve` runs. Name this file under `rule_files`.
groups:
  - name: actcache
    rules:
      - alert: GuardFlagsAboveItsBound
        expr: actcache_rate_alarm == 1
        labels: {severity: page}
        annotations:
          summary: The guard flags clearly more than its bound allows. Run probes report on its log.
      - alert: GuardFileRefused
        expr: increase(actcache_reloads_total{outcome="refused"}[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: The guard's file was replaced by one that the server cannot use. The old guard is in force.
      - alert: GuardLogLosesLines
        expr: increase(actcache_lost_log_lines_total[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: The guard cannot write its log. The disk may be full.
      - alert: JudgeGivesNoVerdict
        expr: increase(actcache_verdicts_total{outcome=~"timeout|error|unreadable"}[5m]) > 0
        labels: {severity: page}
        annotations:
          summary: The judge fails to answer, so flagged requests are stopped without a second opinion.
