{{- $claims := dict "models" (list .Values.modelCache "ReadWriteMany") "data" (list .Values.store "ReadWriteOnce") }}
{{- range $name, $claim := $claims }}
{{- with first $claim }}{{ if and .enabled (not .existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  # `helm uninstall` leaves it, so that nothing stored is lost.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ last $claim }}]
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .size }}}
{{- end }}{{ end }}
{{- end }}
