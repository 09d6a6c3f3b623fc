"""A seeded simulation of the real executor and matcher. docs/simulation.md describes it."""
