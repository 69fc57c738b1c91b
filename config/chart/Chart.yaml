apiVersion: v2
name: inferlane
description: An OpenAI-compatible router and workload controllers for LLM engines
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, router, vllm, sglang]
