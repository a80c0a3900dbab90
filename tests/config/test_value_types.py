import pytest

from meshlm.errors import UserError
from tests.config.toys import make_config


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Oven.fan = 'False'", "needs a bool, not 'False'. Write True or False"),
        ("Oven.fan = 1", "needs a bool, not 1"),
        ("Oven.degrees = 1.5", "needs an int, not 1.5"),
        ("Oven.degrees = 1e3", "Write 1000."),
        ("Oven.degrees = True", "needs an int, not True"),
        ("Oven.degrees = None", "needs an int, not None"),
        ("Oven.degrees = '3'", "Remove the quotes"),
        ("deliver.van = '3'", "needs an int"),
        ("Mixer.turns = '3'", "needs an int"),
        ("Sieve.holes = '3'", "needs an int"),
        ("Bakery.price = True", "needs a float"),
        ("Loaf.flour = 'spelled'", "one of 'wheat', 'spelt', not 'spelled'. Did you mean 'spelt'?"),
        ("Bakery.sign = 3", "needs a str or None, not 3"),
        ("Bakery.tags = 'fresh'", "Write ['fresh']."),
        ("Bakery.tags = ['fresh', 2]", "needs a str, not 2"),
        ("Bakery.hours = (1, 2, 3)", "a tuple of 2"),
        ("Bakery.hours = (1, 'late')", "needs an int, not 'late'"),
        ("Bakery.hours = [1, 2]", "Write (1, 2)."),
        ("Bakery.stock = {'rye': 1.5}", "needs an int, not 1.5"),
        ("Bakery.stock = {7: 1}", "needs a str, not 7"),
        ("Bakery.oven = 'Oven'", "needs a Heater or None"),
        ("Bakery.oven = @Oven", "Write @Oven()."),
        ("Bakery.spare = @a/Oven", "Write @a/Oven()."),
        ("Bakery.ramp = @Ramp", "Write @Ramp()."),
        ("Bakery.oven = @Ramp()", "needs a Heater or None, not @Ramp()"),
        ("Bakery.spare = @Mixer()", "needs an Oven or None, not @Mixer()"),
        ("Bakery.loaves = [@Loaf()]", "gets tin from its caller, so write @Loaf."),
        ("Bakery.loaves = [@Oven]", "returns a Loaf, not @Oven"),
        ("open_shop.make_oven = @Oven()", "Write @Oven."),
    ],
)
def test_a_wrong_type_is_refused(line, message):
    with pytest.raises(UserError, match=r"mine\.gin:2: ") as caught:
        make_config(f"\n{line}")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "line",
    [
        "Bakery.price = 2",
        "Bakery.sign = None",
        "Bakery.tags = ('a', 'b')",
        "Bakery.hours = (1, 2)",
        "Bakery.stock = {'rye': 1}",
        "Bakery.folder = 'some/where'",
        "Bakery.unknown = [1, 'a']",
        "Bakery.oven = @Oven()",
        "Bakery.ramp = @Ramp()",
        "Bakery.loaves = [@Loaf, @a/Loaf]",
        "Loaf.flour = 'spelt'",
        "Oven.degrees = %gin.REQUIRED",
    ],
)
def test_a_fitting_value_is_accepted(line):
    assert [str(each) for each in make_config(line).statements] == [line]


def test_the_macro_that_holds_the_value_is_blamed_once():
    with pytest.raises(UserError) as caught:
        make_config("size = 1.5", shipped="inner = %size\nOven.degrees = %inner\nLoaf.grams = %size")
    assert str(caught.value).splitlines()[1:] == [
        "  mine.gin:1: size sets Oven.degrees, which needs an int, not 1.5."
    ]


def test_shipped_files_are_checked_unless_overridden():
    with pytest.raises(UserError, match=r"shipped\.gin:1: Oven\.fan needs a bool"):
        make_config(shipped="Oven.fan = 'no'")
    assert make_config("Oven.fan = True", shipped="Oven.fan = 'no'").literal("Oven.fan") is True
