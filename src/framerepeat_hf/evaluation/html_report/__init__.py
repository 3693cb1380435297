"""The self-contained page of `framerepeat report --html`."""
