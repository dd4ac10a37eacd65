# Prometheus alert rules for Caddis. They expect the scrape job to be called caddis.
groups:
  - name: caddis
    rules:
      - alert: CaddisDown
        expr: up{job="caddis"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: CaddisStorageFull
        expr: caddis_storage_full == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses writes. Free some disk, raise storage.max_size, or delete sessions with large backlogs."

      - alert: CaddisRefusingSubscriber
        expr: caddis_throttled_subscribers > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is short of room, and refuses messages for the subscriber with the most unacknowledged data. The broker's log names the subscriber."

      - alert: CaddisLagging
        expr: caddis_max_lag_seconds > 86400
        labels: { severity: warning }
        annotations:
          summary: "A subscriber of {{ $labels.instance }} has left a message unacknowledged for over a day. The broker's log names the subscriber."

      - alert: CaddisGroupLagging
        expr: caddis_group_lag_seconds > 900
        labels: { severity: warning }
        annotations:
          summary: "The group {{ $labels.group }} is over 15 minutes behind on {{ $labels.filter }}. Its workers are away, slow or stuck."

      - alert: CaddisGroupDeadLetters
        expr: increase(caddis_dead_letters_total{source="group"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A group of {{ $labels.instance }} has given up on messages. They are under $dead/group/."

      - alert: CaddisDroppingMessages
        expr: increase(caddis_messages_dropped_total{cause!="expired"}[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops messages ({{ $labels.cause }}). Its log names an affected client."

      - alert: CaddisBacklogGrowing
        expr: caddis_backlog_messages > 100000 and deriv(caddis_backlog_messages[15m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A subscriber of {{ $labels.instance }} is away or falling behind. See caddis session list."

      - alert: CaddisSlowDisk
        expr: histogram_quantile(0.99, rate(caddis_sync_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Syncs on {{ $labels.instance }} are slow, and every acknowledgement waits for one."

      - alert: CaddisNearCapacity
        expr: rate(caddis_core_busy_seconds_total[5m]) > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} spends over 80% of its time under its one lock. More processors will not help."

      - alert: CaddisBridgeDown
        expr: caddis_bridge_connected == 0 and caddis_bridge_configured == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The bridge {{ $labels.bridge }} of {{ $labels.instance }} is down, and its messages wait on disk. See caddis bridge list."

      - alert: CaddisBridgeLagging
        expr: caddis_bridge_lag_seconds > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The bridge {{ $labels.bridge }} of {{ $labels.instance }} is over 15 minutes behind. See caddis bridge list."

      - alert: CaddisBridgeDeadLetters
        expr: increase(caddis_bridge_dead_letters_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The bridge {{ $labels.bridge }} of {{ $labels.instance }} has given up on messages. They are under $dead/bridge/."

      - alert: CaddisSettingsDiffer
        expr: caddis_cluster_settings_differ == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The files of {{ $labels.instance }} differ from the cluster's settings, and are not in force. Its log says how."

      - alert: CaddisStreamFault
        expr: caddis_cluster_stream_fault == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} reports that the stream in NATS is {{ $labels.cause }}. Its log says what to do."

      - alert: CaddisNodeNotServing
        expr: caddis_cluster_member == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not a member of its cluster, and refuses every client. Its log says why."
