"""The public interface: wire models, request models and the client."""
