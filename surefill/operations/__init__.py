"""The operator's commands, which query and control the services, their stores and the chain."""
