"""Plans for vLLM, laid out by hand, since simulating them would take most of a test's time."""

from dataclasses import asdict, fields, replace
from itertools import accumulate, pairwise

from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.cost.kv_pool import kv_layout
from mixfleet.planner.cost.memory import ModelShard, RankMemory
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.formats import FormatChoice, stage_formats
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Limits, Rank, Replica, Stage
from mixfleet.planner.plan.schema import IdleCard, JointPlan, Plan, Predicted, SolverSummary
from mixfleet.planner.workload.workload import Workload

CPU = {"type": "cpu", "memory": "1 GiB", "threads": 1}
LIMITS = {"max_sequences": 8, "max_batch_tokens": 64, "max_context": 1024, "kv_tokens": 4096}


def pin(*stages, **settings):
    """A stage is its cards, in one string, and its count of layers."""
    return {"stages": [(cards.split(","), layers) for cards, layers in stages], **settings}


def joint_plan(**plans):
    """These plans, which are all for one fleet and share no card, as one for several models."""
    fleet = next(iter(plans.values())).fleet

    def part(name, plan):
        own = fleet.only(plan.cards_in_use)
        nics = (replace(h.nic, bandwidth_bytes_s=h.nic.bandwidth_bytes_s / 4) for h in own.hosts)
        hosts = tuple(replace(host, nic=nic) for host, nic in zip(own.hosts, nics, strict=True))
        replicas = tuple(replace(each, name=f"{name}.{each.name}") for each in plan.replicas)
        own = replace(own, hosts=hosts)
        return replace(plan, name=name, rate=1.0, fleet=own, replicas=replicas, idle=())

    models = tuple(part(*each) for each in plans.items())
    in_use = {card for plan in models for card in plan.cards_in_use}
    idle = tuple(IdleCard(card, "not pinned") for card in fleet.cards if card not in in_use)
    return JointPlan(fleet=fleet, models=models, idle=idle, solver=models[0].solver)


def vllm_plan(source, hosts, *pins, name="lab", engine="vllm"):
    """`hosts` gives each name its cards, or all its settings."""
    listed = [
        {"name": host, **(given if isinstance(given, dict) else {"cards": given})}
        for host, given in hosts.items()
    ]
    fleet = fleet_from_document({"name": name, "hosts": listed})
    model, profile = load_model(source), load_engine(engine)
    architecture = model.architecture
    decoders = tuple(f"r{n}" for n, each in enumerate(pins) if each.get("role") == "decode")

    def stage(ids, span, choice, limits, stages, speculation):
        cards, ranks = [fleet.cards[id] for id in ids], []
        formats = stage_formats(choice, architecture.dtype, [card.type for card in cards])
        for card, shard in zip(cards, split_stage(architecture, [1] * len(ids)), strict=True):
            part = ModelShard(architecture, shard, formats)
            layout = kv_layout(profile, part, card.type, speculation)
            pool = capabilities_of(profile).pool_limits(limits, stages, speculation)
            blocks = int(layout.blocks_for(limits.kv_tokens, pool))
            kv_bytes = layout.pool_bytes(span, blocks, limits.max_sequences, 0)
            held = RankMemory(part, profile, card.type, card.free_bytes)
            memory = held.account(span, limits, kv_bytes)
            ranks.append(Rank(**asdict(shard), id=card.id, type=card.type.name, memory=memory))
        return Stage(**asdict(formats), layers=span, cards=tuple(ranks)), blocks

    def replica(name, stages, role="both", weights=None, kv=None, limits=None, speculation=None):
        bounds = Limits(**LIMITS | (limits or {}), microbatches=len(stages))
        spans = pairwise([0, *accumulate(layers for _, layers in stages)])
        made, blocks = zip(
            *(
                stage(ids, span, FormatChoice(weights, kv), bounds, len(stages), speculation)
                for (ids, _), span in zip(stages, spans, strict=True)
            ),
            strict=True,
        )
        return Replica(
            name=name,
            role=role,
            share=1 / (len(decoders) if role == "decode" else len(pins) - len(decoders)),
            hands_off_to=decoders * (role == "prefill"),
            weights=made[0].weights,
            kv=made[0].kv,
            speculation=speculation,
            limits=bounds,
            kv_blocks=blocks[0] if profile.memory.pads_layer_groups else None,
            stages=made,
        )

    return Plan(
        model=model,
        engine=profile,
        fleet=fleet,
        workload=Workload(),
        replicas=tuple(replica(f"r{n}", **each) for n, each in enumerate(pins)),
        idle=(),
        predicted=Predicted(*[1] * len(fields(Predicted))),
        solver=SolverSummary(0, 0, 0, "laid out by hand"),
    )
