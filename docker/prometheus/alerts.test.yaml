# promtool test rules alerts.test.yaml
# Each case has four healthy hours, and then one more.
rule_files: [alerts.yaml]
tests:
  - name: A feature goes missing, on two replicas, one of which restarts
    interval: 1m
    input_series:
      - { series: 'whyphi_decisions_total{model="loans",outcome="adverse",instance="a"}', values: 0+3x240 726+6x59 }
      - { series: 'whyphi_decisions_total{model="loans",outcome="favourable",instance="a"}', values: 0+7x240 1684+4x59 }
      - { series: 'whyphi_decisions_total{model="loans",outcome="adverse",instance="b"}', values: 0+3x240 6+6x59 }
      - { series: 'whyphi_decisions_total{model="loans",outcome="favourable",instance="b"}', values: 0+7x240 4+4x59 }
      - { series: 'whyphi_warnings_total{model="loans",code="unexpected_missing",instance="a"}', values: _x240 0+10x60 }
      - { series: 'whyphi_largest_shift{model="loans",player="income",instance="a"}', values: _x250 0.5x50 }
      - { series: 'whyphi_largest_shift{model="loans",player="income",instance="b"}', values: _x250 0.4x50 }
    alert_rule_test:
      - { eval_time: 240m, alertname: WhyphiAdverseRateMoved }
      - { eval_time: 255m, alertname: WhyphiFeatureShifted }
      - eval_time: 300m
        alertname: WhyphiFeatureShifted
        exp_alerts:
          - exp_labels: { model: loans, player: income, severity: critical }
            exp_annotations:
              summary: income has shifted in loans, and moves its scores
              console: &console /console/traffic/loans?view=alert
      - eval_time: 300m
        alertname: WhyphiAdverseRateMoved
        exp_alerts:
          - exp_labels: { model: loans, severity: critical }
            exp_annotations: { summary: The adverse rate of loans has moved to 60%, console: *console }
      - eval_time: 300m
        alertname: WhyphiWarningsRose
        exp_alerts:
          - exp_labels: { model: loans, code: unexpected_missing, severity: warning }
            exp_annotations:
              summary: 50% of the decisions of loans have the warning unexpected_missing
              console: *console

  - name: Changes that may be chance, or are too small to matter
    interval: 1m
    input_series:
      # From 33% to 50%, but of 120 decisions.
      - { series: 'whyphi_decisions_total{model="small",outcome="adverse"}', values: 0+1x300 }
      - { series: 'whyphi_decisions_total{model="small",outcome="favourable"}', values: 0+2x240 481+1x59 }
      # From 30% to 33%, of 600,000.
      - { series: 'whyphi_decisions_total{model="large",outcome="adverse"}', values: 0+3000x240 723300+3300x59 }
      - { series: 'whyphi_decisions_total{model="large",outcome="favourable"}', values: 0+7000x240 1686700+6700x59 }
      - { series: 'whyphi_warnings_total{model="large",code="unseen_category"}', values: 0+2000x240 482300+2300x59 }
      - { series: 'whyphi_largest_shift{model="large",player="age"}', values: 0.05x300 }
    alert_rule_test:
      - { eval_time: 300m, alertname: WhyphiFeatureShifted }
      - { eval_time: 300m, alertname: WhyphiAdverseRateMoved }
      - { eval_time: 300m, alertname: WhyphiWarningsRose }

  - name: Sealing stops
    interval: 1m
    input_series:
      - { series: 'whyphi_sealing_stopped{instance="a"}', values: 0x9 1x10 }
    alert_rule_test:
      - { eval_time: 12m, alertname: WhyphiSealingStopped }
      - eval_time: 16m
        alertname: WhyphiSealingStopped
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations: { summary: a is not sealing its records. Its log says why }
