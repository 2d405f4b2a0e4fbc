"""`make pretrained`: trained models from Hugging Face, converted as a user would."""
