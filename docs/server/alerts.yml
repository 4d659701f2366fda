# Prometheus alert rules for `pyfmrt serve`. Name this file under rule_files.
groups:
  - name: pyfmrt
    rules:
      - alert: PyfmrtWorkerDown
        expr: pyfmrt_workers_up < pyfmrt_workers
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A worker is down, and does not come back."}
      - alert: PyfmrtLearnerDown
        expr: pyfmrt_learner_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The learner is down, so scores go stale and events pile up."}
      - alert: PyfmrtRestarting
        expr: increase(pyfmrt_worker_restarts_total[15m]) > 2 or increase(pyfmrt_learner_restarts_total[15m]) > 2
        for: 0m
        labels: {severity: warning}
        annotations: {summary: "A process keeps dying. The log has the cause."}
      - alert: PyfmrtRequestsFailing
        expr: sum by (job, instance) (rate(pyfmrt_requests_total{status="5xx"}[5m])) > 0.01 * sum by (job, instance) (rate(pyfmrt_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of the requests get a 503."}
      - alert: PyfmrtSlowScoring
        expr: histogram_quantile(0.99, sum by (job, instance, le) (rate(pyfmrt_request_seconds_bucket{route=~"score|auction"}[5m]))) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The p99 of scoring is over 20 ms."}
      - alert: PyfmrtVersionsHeld
        expr: increase(pyfmrt_held_versions_total[5m]) > 0
        for: 0m
        labels: {severity: critical}
        annotations: {summary: "The guard is holding versions back. Find the cause, and then roll back."}
      - alert: PyfmrtFeedBehind
        expr: pyfmrt_lag_versions > 0 and pyfmrt_age_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The feed has versions that the workers cannot read."}
      - alert: PyfmrtStaleModel
        expr: pyfmrt_age_seconds > 900 and (pyfmrt_learner_up == 1 or pyfmrt_version > 1)
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "No version has come for 15 minutes."}
      - alert: PyfmrtMiscalibrated
        expr: pyfmrt_served_calibration > 1.5 or pyfmrt_served_calibration < 0.67
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The served scores are off the observed rate by half."}
      - alert: PyfmrtEventsDropped
        expr: increase(pyfmrt_dropped_events_total[10m]) > 0 or increase(pyfmrt_dropped_impressions_total[10m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations: {summary: "Events are dropped, as the learner or its disk cannot keep up."}
      - alert: PyfmrtOutcomesMissing
        expr: increase(pyfmrt_outage_polls_total[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Outcomes have stopped while impressions go on."}
      - alert: PyfmrtWriteErrors
        expr: increase(pyfmrt_write_errors_total[10m]) > 0
        for: 0m
        labels: {severity: critical}
        annotations: {summary: "The state, the feed or the events cannot be written."}
