"""`mixfleet cards`."""

from mixfleet.api.cli.output import JsonFlag, console, print_json


def command(as_json: JsonFlag = False) -> None:
    """List the built-in card and link profiles."""
    from mixfleet.api.reports.cards import profiles_document, profiles_report
    from mixfleet.hardware_profiles.cards import card_profiles
    from mixfleet.hardware_profiles.links import link_profiles

    if as_json:
        print_json(profiles_document(card_profiles(), link_profiles()))
    else:
        console().print(profiles_report(card_profiles(), link_profiles()))
