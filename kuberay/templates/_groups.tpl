{{/*
What each deployment needs of one pod, as a JSON list. `pieces` is how many such needs it can have
at once: at its max_replicas, and during an update. It takes a Serve config.
*/}}
{{- define "beamsplit.needs" -}}
  {{- $args := include "beamsplit.args" . | fromJson -}}
  {{- $blocks := dict -}}
  {{- range .applications -}}
    {{- if eq .import_path "graphs.app:build" -}}
      {{- range .deployments }}{{ $_ := set $blocks .name . }}{{ end -}}
    {{- end -}}
  {{- end -}}
  {{- $tiers := list -}}
  {{- range $name := list "ingress" "media" -}}
    {{- $tiers = append $tiers (dict "name" $name "resources" (get $args $name | default dict).resources) -}}
  {{- end -}}

  {{- $needs := list -}}
  {{- range $index, $tier := concat $tiers $args.models -}}
    {{- $resources := .resources | default dict -}}
    {{- $engineArgs := .engine_args | default dict -}}
    {{- $nodes := $resources.nodes | default 1 | int -}}
    {{- $ranks := 1 -}}
    {{- range list "tensor" "pipeline" "data" "prefill_context" -}}
      {{- $ranks = mul $ranks (get $engineArgs (printf "%s_parallel_size" .) | default 1) -}}
    {{- end -}}
    {{- if mod $ranks $nodes -}}
      {{- fail (printf "model %q: its %d ranks do not divide among resources.nodes (%d)" .name $ranks $nodes) -}}
    {{- end -}}

    {{- /* As in Beamsplit: vLLM reserves a GPU for each rank, and a sharded model two more CPUs. */ -}}
    {{- $gpus := ternary $ranks 0 (and (ge $index 2) (eq (.engine | default "vllm") "vllm")) -}}
    {{- if not (kindIs "invalid" $resources.gpus) }}{{ $gpus = $resources.gpus }}{{ end -}}
    {{- $gpus = divf $gpus $nodes -}}
    {{- $cpus := ternary (add (div $ranks $nodes) 2) 1 (and (gt $gpus 0.0) (gt $ranks 1)) -}}
    {{- if not (kindIs "invalid" $resources.cpus) }}{{ $cpus = $resources.cpus }}{{ end -}}

    {{- /* A group carries the labels that a tier asks for. Those that it refuses need nothing. */ -}}
    {{- $labels := dict -}}
    {{- range $key, $rule := $resources.node_labels -}}
      {{- if not (hasPrefix "!" (toString $rule)) -}}
        {{- if hasPrefix "ray.io/" $key -}}
          {{- fail (printf "%q: the chart cannot find machines by %s; use accelerator_type, or their Kubernetes labels" $tier.name $key) -}}
        {{- end -}}
        {{- $_ := set $labels $key (toString $rule | trimPrefix "in(" | trimSuffix ")" | splitList "," | first | trim) -}}
      {{- end -}}
    {{- end -}}
    {{- $kind := ternary "gpu" "cpu" (gt $gpus 0.0) -}}
    {{- $rule := get ($resources.node_labels | default dict) "beamsplit/node" -}}
    {{- if and $rule (eq (contains $kind $rule) (hasPrefix "!" $rule)) -}}
      {{- fail (printf "%q needs a %s pod, which its node_labels refuse; remove beamsplit/node there" .name $kind) -}}
    {{- end -}}

    {{- $block := get $blocks (toString .name) | default dict -}}
    {{- $most := ($block.autoscaling_config | default dict).max_replicas | default 1 -}}
    {{- $surge := ternary ($block.max_surge_percent | default 25) 100 (gt $gpus 0.0) -}}
    {{- $needs = append $needs (dict
      "name" (toString .name)
      "gpus" $gpus
      "cpus" $cpus
      "memoryGi" (divf ($resources.memory_bytes | default 0) 1073741824)
      "accelerator" ($resources.accelerator_type | default "")
      "labels" (omit $labels "beamsplit/node")
      "avoidsGpus" (has $rule (list "!gpu" "cpu"))
      "spansNodes" (gt $nodes 1)
      "pieces" (mul $nodes (add $most (divf (mulf $most $surge) 100 | ceil)))
    ) -}}
  {{- end -}}
  {{- toJson $needs -}}
{{- end -}}

{{/* The worker groups, as a JSON list: one for each kind of pod that some deployment needs. */}}
{{- define "beamsplit.groups" -}}
  {{- $values := .Values -}}
  {{- $needs := include "beamsplit.needs" .config | fromJsonArray -}}
  {{- /* Groups keep the order of their first use. KubeRay can add one at the end with no new cluster. */ -}}
  {{- $groups := list -}}
  {{- $byName := dict -}}
  {{- range $needs -}}
    {{- $gpus := ceil .gpus | int -}}
    {{- $words := list (ternary "gpu" "cpu" (gt $gpus 0)) (ternary $gpus "" (gt $gpus 1)) .accelerator (ternary "linked" "" .spansNodes) -}}
    {{- if .labels }}{{ $words = append $words (toJson .labels | sha256sum | trunc 6) }}{{ end -}}
    {{- $name := regexReplaceAll "[^a-z0-9]+" (compact $words | join "-" | lower) "-" -}}
    {{- if not (hasKey $byName $name) -}}
      {{- $group := merge (pick . "accelerator" "labels" "spansNodes") (dict "name" $name "gpus" $gpus "pods" 0.0 "minPods" 0) -}}
      {{- $kind := ternary $values.gpu $values.cpu (gt $gpus 0) -}}
      {{- $selector := deepCopy $kind.nodeSelector -}}
      {{- range $key, $value := .labels }}{{ $_ := set $selector $key $value }}{{ end -}}
      {{- if .accelerator -}}
        {{- if not (hasKey $values.gpu.accelerators .accelerator) -}}
          {{- fail (printf "model %q needs accelerator_type %s; set gpu.accelerators.%s to the labels of the machines that have one" .name .accelerator .accelerator) -}}
        {{- end -}}
        {{- $selector = mergeOverwrite $selector (get $values.gpu.accelerators .accelerator) -}}
      {{- end -}}
      {{- $_ := set $group "nodeSelector" $selector -}}
      {{- $_ := set $group "tolerations" $kind.tolerations -}}
      {{- $_ := set $group "cpus" (ternary (mulf $gpus $values.gpu.cpusPerGpu) $values.cpu.cpus (gt $gpus 0)) -}}
      {{- $_ := set $group "memoryGi" (ternary (mulf $gpus $values.gpu.memoryGiPerGpu) $values.cpu.memoryGi (gt $gpus 0)) -}}
      {{- $_ := set $byName $name $group -}}
      {{- $groups = append $groups $group -}}
    {{- end -}}
    {{- $group := get $byName $name -}}
    {{- if eq .name "ingress" }}{{ $_ := set $group "minPods" $values.cpu.minPods }}{{ end -}}

    {{- /* A pod fits as many replicas as share its GPU. */ -}}
    {{- $sharing := 1.0 -}}
    {{- if and (gt .gpus 0.0) (lt .gpus 1.0) }}{{ $sharing = divf 1 .gpus | floor }}{{ end -}}
    {{- $_ := set $group "cpus" (maxf $group.cpus (mulf .cpus $sharing) | ceil) -}}
    {{- $_ := set $group "memoryGi" (maxf $group.memoryGi (mulf .memoryGi $sharing) | ceil) -}}
  {{- end -}}

  {{- /*
  Ray may put a replica in any group that fits it, and that must not use up another model's pods. So
  a group's maximum counts every replica that could go there. Only those that exist cost a pod.
  */ -}}
  {{- range $group := $groups -}}
    {{- range $need := $needs -}}
      {{- $perPod := .pieces -}}
      {{- range $resource := list "gpus" "cpus" "memoryGi" -}}
        {{- with get $need $resource }}{{ $perPod = minf $perPod (divf (get $group $resource) . | floor) }}{{ end -}}
      {{- end -}}
      {{- $isKeptOut := or (and $group.gpus .avoidsGpus) (not (has .accelerator (list "" $group.accelerator))) -}}
      {{- if and $perPod (not $isKeptOut) -}}
        {{- $_ := set $group "pods" (addf $group.pods (divf .pieces $perPod | ceil)) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- toJson $groups -}}
{{- end -}}
