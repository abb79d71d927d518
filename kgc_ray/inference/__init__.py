"""Using a trained model: the model directory, and `Ranker` with one module for each of its uses."""
