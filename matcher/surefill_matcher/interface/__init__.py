"""The public interface: wire models, signed messages and the clients."""
