{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $address := and .Values.batch.enabled .Values.batch.server.address }}
{{- if .Values.server.enabled }}
{{- $clients := $policy.clients }}
{{- if $address }}
{{- $batch := include "shardwright.selector" (list . "batch") | fromYaml }}
{{- $clients = append $clients (dict "podSelector" (dict "matchLabels" $batch)) }}
{{- end }}
---
# The server opens no connection. Probes come from the pod's own node, which no policy keeps out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "shardwright.metadata" (list . "server" "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "shardwright.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- range $port, $peers := dict "grpc" $clients "metrics" $policy.scrapers }}
    {{- /* To Kubernetes, a rule with no peers admits everybody. */}}
    {{- if $peers }}
    - from: {{ toJson $peers }}
      ports: [{port: {{ index $.Values.server.ports $port | int }}}]
    {{- end }}
    {{- end }}
{{- end }}
{{- if .Values.batch.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "shardwright.metadata" (list . "batch" "-batch") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "shardwright.selector" (list . "batch") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- if $address }}
  egress:
    - ports:
        {{- /* A policy sees the pod's port, not the Service's. OpenShift's DNS pods have 5353. */}}
        {{- range list 53 5353 }}
        - {port: {{ . }}, protocol: UDP}
        - {port: {{ . }}, protocol: TCP}
        {{- end }}
        {{- range splitList "," $address }}
        - {port: {{ splitList ":" . | last | atoi }}, protocol: TCP}
        {{- end }}
  {{- end }}
{{- end }}
{{- end }}
