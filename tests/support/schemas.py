"""JSON Schemas that strain a grammar compiler, by design and at random."""

KEYWORDS = {
    "type": ["string", "integer", "number", "array", "object", ["string", "null"], "bogus", 7, []],
    "enum": [[], [1, "a", None], [{"a": []}], "a"],
    "const": [None, "<think>", "\u0000", 1e308, -(10**30)],
    "pattern": ["^a+$", "(a*)*b", "(", "(?=a)", "a{1000}{1000}", "(" * 300 + ")" * 300, 7],
    "format": ["date", "email", "bogus"],
    "minimum": [0, -1e308, 0.1, "a"],
    "maximum": [0, 1e308, 1e-300],
    "multipleOf": [3, 0, -1, 0.001, 1e300],
    "minLength": [0, 5, 10**12],
    "maxLength": [0, 3, 10**12, -1],
    "minItems": [0, 2, 10**9],
    "maxItems": [0, 2, 10**18],
    "required": [[], ["a"], ["a", "a"], [1], "a"],
    "additionalProperties": [False, True, 7],
    "$ref": ["#", "#/$defs/a", "#/$defs/absent", "#/properties/a", "file:///absent.json", 7],
}


def random_schema(rng, depth=3):
    """Valid or not."""
    schema = {
        key: rng.choice(KEYWORDS[key]) for key in rng.sample(list(KEYWORDS), rng.randrange(3))
    }
    for _ in range(rng.randrange(3) if depth else 0):
        parts = [random_schema(rng, depth - 1) for _ in range(rng.randrange(1, 3))]
        match rng.choice(
            ["properties", "$defs", "items", "anyOf", "oneOf", "allOf", "prefixItems"]
        ):
            case "properties" | "$defs" as key:
                schema[key] = dict(
                    zip(("a", rng.choice(["", '"', "</tool_call>"])), parts, strict=False)
                )
            case "items":
                schema["items"] = parts[0]
            case key:
                schema[key] = parts
    return schema


def reference_chain(length):
    """Each definition refers to the next. Compiling it recurses that deep."""
    links = {
        f"d{index}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{index + 1}"}}}
        for index in range(length)
    }
    return {"$defs": links | {f"d{length}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


def optional_properties(count):
    properties = {f"p{index}": {"type": "boolean"} for index in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def holding(schema):
    """An answer gets to this one only after its first tokens."""
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def ambiguous(ways):
    """Arrays in arrays, of which each can be read in many ways. Each level costs more to parse."""
    inner = {"$ref": "#/$defs/a"}
    readings = [{"type": "array", "maxItems": most, "items": inner} for most in range(1, ways)]
    return {"$defs": {"a": {"type": "array", "items": {"anyOf": [inner, *readings]}}}} | holding(
        inner
    )


SLOW_TO_COMPILE = {"type": "integer", "multipleOf": 9_999_991}  # a state for each remainder


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
