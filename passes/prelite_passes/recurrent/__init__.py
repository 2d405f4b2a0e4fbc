"""Finding recurrent layers, and writing them in a form that TFLite runs well."""
