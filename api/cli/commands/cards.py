"""`mixfleet cards`."""

from mixfleet.api.cli.output import JsonFlag, print_result


def command(as_json: JsonFlag = False) -> None:
    """List the built-in card and link profiles."""
    from mixfleet.api.reports.cards import profiles_document, profiles_report
    from mixfleet.hardware_profiles.cards import card_profiles
    from mixfleet.hardware_profiles.links import link_profiles

    cards, links = card_profiles(), link_profiles()
    print_result(as_json, profiles_document(cards, links), profiles_report(cards, links))
