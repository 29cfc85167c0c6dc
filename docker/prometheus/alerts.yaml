# Prometheus rules for whyphi. docs/guides/on-call.md says what to do about each alert.
# If one Prometheus scrapes several stores, add their label beside `model` in each `by` and `on`.
groups:
  - name: whyphi
    interval: 1m
    rules:
      # Each rate is of the last hour, or of the 24 hours before it, summed over the replicas.
      - record: model:whyphi_decisions:increase1h
        expr: sum by (model) (increase(whyphi_decisions_total[1h]))
      - record: model:whyphi_decisions:increase_day_before
        expr: sum by (model) (increase(whyphi_decisions_total[1d] offset 1h))
      - record: model:whyphi_outcomes:increase1h
        expr: sum by (model) (increase(whyphi_decisions_total{outcome!="unknown"}[1h]))
      - record: model:whyphi_outcomes:increase_day_before
        expr: sum by (model) (increase(whyphi_decisions_total{outcome!="unknown"}[1d] offset 1h))
      - record: model:whyphi_adverse:ratio1h
        expr: |
          sum by (model) (increase(whyphi_decisions_total{outcome="adverse"}[1h]))
          / (model:whyphi_outcomes:increase1h >= 30)
      - record: model:whyphi_adverse:ratio_day_before
        expr: |
          sum by (model) (increase(whyphi_decisions_total{outcome="adverse"}[1d] offset 1h))
          / (model:whyphi_outcomes:increase_day_before >= 100)
      - record: model_code:whyphi_warnings:ratio1h
        expr: |
          sum by (model, code) (increase(whyphi_warnings_total[1h]))
          / on (model) group_left () (model:whyphi_decisions:increase1h >= 30)
      # A warning that the day before never had has no series then, and its rate was 0.
      - record: model_code:whyphi_warnings:ratio_day_before
        expr: |
          (
            sum by (model, code) (increase(whyphi_warnings_total[1d] offset 1h))
            or 0 * model_code:whyphi_warnings:ratio1h
          ) / on (model) group_left () (model:whyphi_decisions:increase_day_before >= 100)

      # The gauge is 0 unless the shift is too large for chance. This also asks that it matters.
      - alert: WhyphiFeatureShifted
        expr: max by (model, player) (whyphi_largest_shift) > 0.1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.player }} has shifted in {{ $labels.model }}, and moves its scores"
          console: "/console/traffic/{{ $labels.model }}?view=alert"

      # A change must be 5 points, and 4.5 standard errors. On the scale asin(sqrt(rate)), the
      # standard error is sqrt(1/n + 1/m) / 2 whatever the rate, so small rates need no special case.
      - alert: WhyphiAdverseRateMoved
        expr: |
          model:whyphi_adverse:ratio1h
          and abs(model:whyphi_adverse:ratio1h - model:whyphi_adverse:ratio_day_before) > 0.05
          and abs(
            asin(sqrt(clamp_max(model:whyphi_adverse:ratio1h, 1)))
            - asin(sqrt(clamp_max(model:whyphi_adverse:ratio_day_before, 1)))
          ) > 4.5 * sqrt(1 / model:whyphi_outcomes:increase1h + 1 / model:whyphi_outcomes:increase_day_before) / 2
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "The adverse rate of {{ $labels.model }} has moved to {{ $value | humanizePercentage }}"
          console: "/console/traffic/{{ $labels.model }}?view=alert"

      - alert: WhyphiWarningsRose
        expr: |
          model_code:whyphi_warnings:ratio1h
          and model_code:whyphi_warnings:ratio1h - model_code:whyphi_warnings:ratio_day_before > 0.05
          and (
            asin(sqrt(clamp_max(model_code:whyphi_warnings:ratio1h, 1)))
            - asin(sqrt(clamp_max(model_code:whyphi_warnings:ratio_day_before, 1)))
          ) > on (model) group_left ()
          4.5 * sqrt(1 / model:whyphi_decisions:increase1h + 1 / model:whyphi_decisions:increase_day_before) / 2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the decisions of {{ $labels.model }} have the warning {{ $labels.code }}"
          console: "/console/traffic/{{ $labels.model }}?view=alert"

      - alert: WhyphiSealingStopped
        expr: whyphi_sealing_stopped > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is not sealing its records. Its log says why"
