"""The Kubernetes API client: credentials, requests and watches."""
