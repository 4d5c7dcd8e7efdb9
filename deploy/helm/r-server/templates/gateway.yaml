{{- if .Values.gateway.enabled }}
{{- $gateway := .Values.gateway }}
{{- $rls := $gateway.rateLimitService }}
{{- $hasTls := and $rls.enabled $rls.tlsSecret }}
{{- $component := dict "root" . "name" "r-gateway" "values" $gateway }}
{{- $listenHost := include "r-server.listenHost" . -}}
apiVersion: v1
kind: Service
metadata:
  name: r-gateway
spec:
  {{- with .Values.ipFamily }}
  ipFamilies: [{{ . }}]
  {{- end }}
  selector:
    app.kubernetes.io/name: r-gateway
  ports:
    - { name: http, port: 7456, targetPort: http }
    {{- if $hasTls }}
    - { name: tls-grpc, port: 8081, targetPort: grpc }
    {{- else if $rls.enabled }}
    - { name: grpc, port: 8081, targetPort: grpc, appProtocol: grpc }
    {{- end }}
{{- with $gateway.rules }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: r-gateway
data:
  rules.toml: {{ toJson . }}
{{- end }}
{{- if $rls.enabled }}
{{- if eq (empty $rls.config) (empty $rls.existingConfigMap) }}
{{- fail "gateway.rateLimitService needs exactly one of config and existingConfigMap" }}
{{- end }}
{{- with $rls.config }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: r-gateway-rls
data:
  {{- range $fileName, $text := . }}
  {{ quote $fileName }}: {{ toJson $text }}
  {{- end }}
{{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: r-gateway
spec:
  replicas: {{ $gateway.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels:
      app.kubernetes.io/name: r-gateway
  template:
    metadata:
      {{- include "r-server.podMetadata" $component | nindent 6 }}
    spec:
      {{- include "r-server.podSettings" $component | nindent 6 }}
      topologySpreadConstraints:
        {{- include "r-server.zoneSpread" "r-gateway" | nindent 8 }}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: r-gateway
          {{- include "r-server.containerSettings" $component | nindent 10 }}
          # Not /readyz: while the fleet is down, the gateway must still apply on_outage.
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
          lifecycle:
            # Time for the Service to stop sending new connections to this pod.
            preStop:
              sleep: { seconds: 5 }
          command: [r-gateway]
          args:
            - --domain={{ include "r-server.domain" . }}
            - --listen={{ $listenHost }}:7456
            - --key-file=/etc/r-gateway/key
            - --token-file=/etc/r-gateway/tokens
            - --workers={{ $gateway.workers }}
            {{- if $gateway.reportKeys }}
            - --report-keys
            {{- end }}
            {{- if $gateway.rules }}
            - --rules=/etc/r-gateway-rules/rules.toml
            {{- end }}
            {{- if $rls.enabled }}
            - --rls-listen={{ $listenHost }}:8081
            - --rls-config=/etc/r-gateway-rls
            {{- end }}
            {{- if $hasTls }}
            - --rls-tls-cert=/etc/r-gateway-tls/tls.crt
            - --rls-tls-key=/etc/r-gateway-tls/tls.key
            - --rls-tls-client-ca=/etc/r-gateway-tls/ca.crt
            {{- end }}
            {{- range $gateway.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - { name: http, containerPort: 7456 }
            {{- if $rls.enabled }}
            - { name: grpc, containerPort: 8081 }
            {{- end }}
          volumeMounts:
            - { name: secrets, mountPath: /etc/r-gateway, readOnly: true }
            {{- if $gateway.rules }}
            - { name: rules, mountPath: /etc/r-gateway-rules, readOnly: true }
            {{- end }}
            {{- if $rls.enabled }}
            - { name: rls, mountPath: /etc/r-gateway-rls, readOnly: true }
            {{- end }}
            {{- if $hasTls }}
            - { name: tls, mountPath: /etc/r-gateway-tls, readOnly: true }
            {{- end }}
      volumes:
        - name: secrets
          secret:
            secretName: {{ $gateway.existingSecret | default "r-gateway" | quote }}
            defaultMode: 288 # 0440
        {{- if $gateway.rules }}
        - name: rules
          configMap: { name: r-gateway }
        {{- end }}
        {{- if $rls.enabled }}
        - name: rls
          configMap:
            name: {{ $rls.existingConfigMap | default "r-gateway-rls" | quote }}
        {{- end }}
        {{- if $hasTls }}
        - name: tls
          secret:
            secretName: {{ quote $rls.tlsSecret }}
            defaultMode: 288 # 0440
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: r-gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: r-gateway
{{- end }}
