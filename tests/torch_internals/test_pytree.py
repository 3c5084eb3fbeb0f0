"""What mixprec expects of torch's walks over nested containers."""

from collections import OrderedDict, namedtuple

from mixprec._torch import pytree

Pair = namedtuple("Pair", "first second")
TREE = (1, [None, "two"], OrderedDict(z=Pair(3.0, 4), a=5))
LEAVES = [1, None, "two", 3.0, 4, 5]


def test_leaves_come_in_order_of_insertion_and_include_none():
    assert pytree.tree_leaves(TREE) == LEAVES


def test_a_structure_rebuilds_its_tree_and_compares_by_containers_alone():
    leaves, structure = pytree.tree_flatten(TREE)
    rebuilt = pytree.tree_unflatten(leaves, structure)
    assert leaves == LEAVES and repr(rebuilt) == repr(TREE)
    assert pytree.tree_flatten(pytree.tree_map(str, TREE))[1] == structure
    assert pytree.tree_flatten(list(TREE))[1] != structure


def test_paths_print_as_python_indexes():
    pairs, _ = pytree.tree_flatten_with_path(TREE)
    assert [leaf for _, leaf in pairs] == LEAVES
    assert "".join(map(str, pairs[3][0])) == "[2]['z'].first"


def test_mapping_one_type_leaves_the_others():
    negated = pytree.tree_map_only(int, lambda x: -x, TREE)
    assert negated == (-1, [None, "two"], OrderedDict(z=Pair(3.0, -4), a=-5))
