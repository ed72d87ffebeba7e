"""`mixfleet schema`"""

from mixfleet.api.cli.output import JsonFlag, print_json


def command(as_json: JsonFlag = False) -> None:
    """Print the fleet file's JSON Schema, for editors."""
    from mixfleet.hardware_profiles.fleet_file.schema import fleet_schema

    print_json(fleet_schema())
