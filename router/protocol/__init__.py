"""Wire formats of clients and engines: APIs, bodies, prompts, events, usage and errors. No I/O."""
