"""The command line's names for the lens families. It imports nothing, so that --help is instant."""

FAMILY_CLASS_NAMES = {"sie": "SIE", "nie": "NIE", "pl": "PowerLaw", "nfw": "NFW"}
