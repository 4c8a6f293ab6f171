"""The steps of `restore_module`, which replay a model's history on the module that it was captured from."""
