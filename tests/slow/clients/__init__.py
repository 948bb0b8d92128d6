"""Third-party clients, a browser and a fuzzer. A package, so that its graph ends with it."""
