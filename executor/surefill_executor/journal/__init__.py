"""The store of settlements, transactions and events. Writes are functions of a `UnitOfWork`."""
