"""Rate limits of routes and tenants, counted in this process or shared through Valkey."""
