"""prelite against its peers, measured in one run. Each benchmark is listed in `__main__`."""
