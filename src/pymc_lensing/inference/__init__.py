"""From a lens model to independent runs, by the method that suits the model."""
