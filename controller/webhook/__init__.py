"""The validating admission webhook, for the rules that a CRD cannot express."""
