# Prometheus alert rules for the gateway. Every deployment is told apart by its job label.
groups:
  - name: seatgate
    rules:
      # By absence and not by `up`, so that it needs no job name and also sees a pod that is gone.
      - alert: SeatgateDown
        expr: |
          max by (job) (max_over_time(seatgate_open_connections[1d]))
            unless max by (job) (seatgate_open_connections)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No gateway of {{ $labels.job }} answers scrapes"
          description: Look at its events and logs. After a removal on purpose, this clears in a day.

      - alert: SeatgateServerErrors
        expr: |
          sum by (job, route) (rate(seatgate_requests_total{status="5xx"}[5m]))
            / sum by (job, route) (rate(seatgate_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests to {{ $labels.route }} fail with 5xx"
          description: The reasons in seatgate_refusals_total tell the upstream, a provider and overload apart.

      - alert: SeatgateSourceNotReady
        expr: min by (job, source) (seatgate_source_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The source {{ $labels.source }} cannot verify tokens"
          description: Its callers get 503. Run `seatgate doctor`.

      - alert: SeatgateProviderFailing
        expr: |
          sum by (job, source) (rate(seatgate_provider_failures_total[10m]))
            / sum by (job, source) (rate(seatgate_provider_calls_total[10m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most calls to the provider of {{ $labels.source }} fail"
          description: Cached keys and verdicts may hide this for a while. Run `seatgate doctor`.

      - alert: SeatgateTokensRefused
        # Not missing-token or expired-token, which every OAuth client meets in normal use.
        expr: |
          sum by (job, route) (rate(seatgate_refusals_total{reason=~"invalid-token|wrong-audience|unknown-token|stale-generation|wrong-plane|revoked-token"}[10m]))
            / sum by (job, route) (rate(seatgate_requests_total[10m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a quarter of requests to {{ $labels.route }} carry a bad token"
          description: Suspect a changed audience, or rotated seats that were not handed out. Run `seatgate explain`.

      - alert: SeatgateCallsDenied
        # Not the verdict "report", under which calls still go through.
        expr: |
          sum by (job, route) (rate(seatgate_rule_decisions_total{verdict="deny"}[10m]))
            / sum by (job, route) (rate(seatgate_rule_decisions_total[10m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The rules deny most calls to {{ $labels.route }}"
          description: Suspect a changed rule or group. `seatgate audit --verdict deny` shows whose, and why.

      - alert: SeatgateReloadFailed
        expr: seatgate_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} still runs its old configuration"
          description: The files on disk are bad, and its next start will fail. Run `seatgate check`.

      - alert: SeatgateSeatGenerationsDiffer
        expr: max by (job) (seatgate_seat_generation) != min by (job) (seatgate_seat_generation)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The replicas of {{ $labels.job }} hold different seat registries"
          description: One of them still accepts rotated tokens. Check how the registry reaches it.

      - alert: SeatgateAuditLinesLost
        expr: increase(seatgate_audit_lines_lost_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not write audit lines"
          description: Check the disk, or whatever reads its standard output.

      - alert: SeatgateServersCrashing
        expr: |
          sum by (job, route) (increase(seatgate_process_stops_total{cause=~"crashed|start-failed|invalid-output"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "The stdio servers of {{ $labels.route }} crash or do not start"
          description: The log has each one's exit status and last line. Run `seatgate doctor`.

      - alert: SeatgateServersOutOfMemory
        # Not memory-limit, which stops only idle servers.
        expr: sum by (job, route) (increase(seatgate_process_stops_total{cause="out-of-memory"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A stdio server of {{ $labels.route }} was killed in a call, for want of memory"
          description: The log says whose it was. Raise limits.process_memory, or the container's memory limit.

      - alert: SeatgateToolsChanged
        expr: max by (job, route) (seatgate_tool_changes) > 0
        labels: {severity: warning}
        annotations:
          summary: "The server of {{ $labels.route }} differs from its tool lock"
          description: What differs is withheld. Review it with `seatgate tools diff`, then run `seatgate tools lock`.
