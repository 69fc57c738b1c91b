"""A simulated vLLM or SGLang engine, shared by the demo, the tests and the benchmarks."""
