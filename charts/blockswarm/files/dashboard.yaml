# A Grafana dashboard. The chart turns it into JSON.
uid: blockswarm
title: blockswarm
schemaVersion: 39
refresh: 30s
time: {from: now-1h, to: now}
templating:
  list:
    - {name: source, type: datasource, query: prometheus}
    - name: namespace
      type: query
      datasource: &source {type: prometheus, uid: $source}
      query: label_values(blockswarm_swarm_ready, namespace)
      refresh: 2
    - name: swarm
      type: query
      datasource: *source
      query: label_values(blockswarm_swarm_ready{namespace="$namespace"}, swarm)
      refresh: 2
panels:
  - &panel
    title: Tokens a second
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 8, h: 8}
    targets:
      - {refId: A, legendFormat: served, expr: 'blockswarm_swarm_tokens_per_second{namespace="$namespace", swarm="$swarm"}'}
      - {refId: B, legendFormat: capacity, expr: 'blockswarm_swarm_capacity_tokens_per_second{namespace="$namespace", swarm="$swarm"}'}
  - <<: *panel
    title: Waiting calls
    gridPos: {x: 8, "y": 0, w: 8, h: 8}
    targets:
      - {refId: A, legendFormat: calls, expr: 'blockswarm_swarm_queued_calls{namespace="$namespace", swarm="$swarm"}'}
  - <<: *panel
    title: KV cache in use on the fullest server
    gridPos: {x: 16, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0, max: 1}}
    targets:
      - {refId: A, legendFormat: in use, expr: 'blockswarm_swarm_cache_use_ratio{namespace="$namespace", swarm="$swarm"}'}
  - <<: *panel
    title: Coverage
    gridPos: {x: 0, "y": 8, w: 12, h: 8}
    targets:
      - {refId: A, legendFormat: servers, expr: 'blockswarm_swarm_servers{namespace="$namespace", swarm="$swarm"}'}
      - {refId: B, legendFormat: copies, expr: 'blockswarm_swarm_copies{namespace="$namespace", swarm="$swarm"}'}
  - <<: *panel
    title: Moves and faults in 5 minutes
    gridPos: {x: 12, "y": 8, w: 12, h: 8}
    targets:
      - refId: A
        legendFormat: "{{reason}}"
        # A reason's series begins with its first Event, which `increase` alone would miss.
        expr: >-
          sum by (reason) (
          (blockswarm_swarm_events_total{namespace="$namespace", swarm="$swarm"} unless blockswarm_swarm_events_total offset 5m)
          or increase(blockswarm_swarm_events_total{namespace="$namespace", swarm="$swarm"}[5m]))
      - {refId: B, legendFormat: failovers, expr: 'sum(increase(blockswarm_gateway_failovers_total{namespace="$namespace", swarm="$swarm"}[5m]))'}
  - <<: *panel
    title: Time to the first token
    gridPos: {x: 0, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: P50
        legendFormat: p50
        expr: histogram_quantile(0.50, sum by (le) (rate(blockswarm_gateway_first_token_seconds_bucket{namespace="$namespace", swarm="$swarm"}[5m])))
      - refId: P99
        legendFormat: p99
        expr: histogram_quantile(0.99, sum by (le) (rate(blockswarm_gateway_first_token_seconds_bucket{namespace="$namespace", swarm="$swarm"}[5m])))
  - <<: *panel
    title: Time between tokens
    gridPos: {x: 12, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: P50
        legendFormat: p50
        expr: histogram_quantile(0.50, sum by (le) (rate(blockswarm_gateway_between_tokens_seconds_bucket{namespace="$namespace", swarm="$swarm"}[5m])))
      - refId: P99
        legendFormat: p99
        expr: histogram_quantile(0.99, sum by (le) (rate(blockswarm_gateway_between_tokens_seconds_bucket{namespace="$namespace", swarm="$swarm"}[5m])))
  - <<: *panel
    title: Speed of each server, in block-tokens a second
    gridPos: {x: 0, "y": 24, w: 12, h: 8}
    targets:
      - {refId: A, legendFormat: "{{pod}}", expr: 'blockswarm_engine_capacity{namespace="$namespace", swarm="$swarm"}'}
  - <<: *panel
    title: Prefix cache hits
    gridPos: {x: 12, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0, max: 1}}
    targets:
      - refId: A
        legendFormat: of prompt tokens
        expr: >-
          sum(rate(blockswarm_gateway_prefix_hit_tokens_total{namespace="$namespace", swarm="$swarm"}[5m]))
          / sum(rate(blockswarm_gateway_prefix_lookup_tokens_total{namespace="$namespace", swarm="$swarm"}[5m]))
