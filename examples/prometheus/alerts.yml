# Every server of a store reports the same values, so each rule deduplicates them with `max`.
groups:
  - name: shiftboss
    rules:
      - alert: ShiftbossJobsWait
        expr: >
          max by (queue) (shiftboss_oldest_pending_seconds) > 300
          unless max by (queue) (shiftboss_queue_paused) == 1
        for: 5m
        annotations:
          summary: "A job in {{ $labels.queue }} has waited {{ $value | humanizeDuration }}"
          description: Run `shiftboss doctor` and `shiftboss instances`.

      - alert: ShiftbossDeadLettersGrow
        expr: max by (queue) (delta(shiftboss_jobs{status="buried"}[15m])) > 0
        annotations:
          summary: "Jobs in {{ $labels.queue }} are being buried"
          description: Run `shiftboss dlq`.

      - alert: ShiftbossHandlerFails
        expr: >
          max by (handler) (rate(shiftboss_attempts_total{outcome="failed"}[10m]))
          / sum by (handler) (max by (handler, outcome) (rate(shiftboss_attempts_total[10m]))) > 0.2
        for: 10m
        annotations:
          summary: "{{ $value | humanizePercentage }} of the attempts of {{ $labels.handler }} fail"
          description: Run `shiftboss log --event failed`.

      - alert: ShiftbossWorkersCrash
        expr: max by (host, pool) (increase(shiftboss_worker_restarts_total[10m])) > 5
        annotations:
          summary: "Workers of {{ $labels.pool }} on {{ $labels.host }} are crashing repeatedly"

      - alert: ShiftbossHasNoSupervisor
        expr: max(shiftboss_supervisors{state="alive"}) == 0 or absent(shiftboss_supervisors)
        for: 2m
        annotations:
          summary: No supervisor is running, or the server cannot be scraped
