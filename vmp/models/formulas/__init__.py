"""From a formula's text to the recipes of its terms."""
