"""The kinds of the Gateway API and its inference extension. Their CRDs are upstream's."""
