"""The kinds of factor of q. Nothing outside `engine` names one: it asks a `QFactor` what it can do."""
