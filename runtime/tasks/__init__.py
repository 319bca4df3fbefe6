"""What each kind of data asks of a model: its inputs, a head, a loss and a learning rate."""
