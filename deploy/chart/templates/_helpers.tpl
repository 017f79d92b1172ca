{{/*
At most 40 characters, which leaves room for the Job's suffixes in a host name. A Service's name
starts with a letter and has no dot, though a release's may.
*/}}
{{- define "shardwright.name" -}}
{{- $name := .Release.Name -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = print "shardwright-" $name }}{{ end -}}
{{- if not (contains "shardwright" $name) }}{{ $name = print $name "-shardwright" }}{{ end -}}
{{- if gt (len $name) 40 }}{{ $name = print (trunc 32 $name) (sha256sum $name | trunc 8) }}{{ end -}}
{{- replace "." "-" $name -}}
{{- end }}

{{/* The templates from here on take a list: the root context, "server" or "batch", and more. */}}
{{- define "shardwright.selector" -}}
app.kubernetes.io/name: shardwright
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "shardwright.labels" -}}
{{ include "shardwright.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Third in the list: the suffix of the name. */}}
{{- define "shardwright.metadata" -}}
name: {{ print (include "shardwright.name" (first .)) (index . 2) | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "shardwright.labels" . | nindent 2 }}
{{- end }}

{{- define "shardwright.podMetadata" -}}
{{- $pod := (index (first .).Values (index . 1)).pod -}}
labels: {{ merge (include "shardwright.labels" . | fromYaml) (default dict $pod.labels) | toJson }}
annotations: {{ default dict $pod.annotations | toJson }}
{{- end }}

{{- define "shardwright.podSpec" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  fsGroupChangePolicy: OnRootMismatch
  {{- with $values.user.supplementalGroups }}
  supplementalGroups:
    {{- range . }}
    - {{ int64 . }}
    {{- end }}
  {{- end }}
  {{- range $key, $id := omit $values.user "supplementalGroups" }}
  {{- if $id }}
  {{ $key }}: {{ int64 $id }}
  {{- end }}
  {{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := omit (index $values (index . 1)).pod "labels" "annotations" }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}

{{- define "shardwright.container" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{- $repository := required "set image.repository to where you pushed the image" $image.repository -}}
{{- $version := print ":" (default $root.Chart.AppVersion $image.tag) -}}
{{- if $image.digest }}{{ $version = print "@" $image.digest }}{{ end -}}
name: {{ index . 1 }}
image: {{ print $repository $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ (index $root.Values (index . 1)).resources | toJson }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* These two take the root context and a map from folders to the names of Secrets, or to "". */}}
{{- define "shardwright.secretMounts" -}}
{{- range $folder, $secret := last . }}
{{- if $secret }}
- {name: {{ $folder }}, mountPath: {{ print (first $).Values.secretsPath "/" $folder | toJson }}, readOnly: true}
{{- end }}
{{- end }}
{{- end }}

{{- define "shardwright.secretVolumes" -}}
{{- range $folder, $secret := last . }}
{{- if $secret }}
- {name: {{ $folder }}, secret: {secretName: {{ quote $secret }}}}
{{- end }}
{{- end }}
{{- end }}

{{/*
One element of `args`, from a list of the pieces of its text. Kubernetes would expand a $(NAME) in
it, and YAML gives us whole numbers as floats, which would print as 1e+06.
*/}}
{{- define "shardwright.argument" -}}
{{- $text := "" -}}
{{- range . }}{{ $text = print $text (ternary (int64 .) . (kindIs "float64" .)) }}{{ end -}}
{{- replace "$" "$$" $text | toJson -}}
{{- end }}
