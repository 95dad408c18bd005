"""TableEncoder encodes equal values equally, whatever the library, dtype or format."""

import copy
import datetime as dt
import io
import json
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from tiny import save_and_reload


def create_frame(column):
    if isinstance(column, pl.Series):
        return pl.DataFrame({"a": column})
    if isinstance(column, pa.Array):
        return pa.table({"a": column})
    return pd.DataFrame({"a": pd.Series(column, dtype=object) if isinstance(column, list) else column})


def fit_encoder(column, **options):
    encoder = nn.TableEncoder(**options)
    encoder._fit_columns("x", create_frame(column), None)
    return encoder


def encode_column(encoder, column):
    return encoder._encode_input("x", create_frame(column))


def get_categories(encoder, column):
    """Return the category that each value matches, or None."""
    categories = [*encoder.columns["a"]["categories"], None]
    return [categories[int(index)] for index in encode_column(encoder, column)[:, 0]]


def fit_model(frame, **options):
    model = nn.Sequential(nn.TableEncoder(), nn.Dense(1), seed=0)
    model.fit(frame, np.zeros(len(frame)), loss="mse", epochs=0, **options)
    return model


def create_variants(values, texts, *arrow_types):
    """Return one column in every library and in each type, with a missing value in its fourth row."""
    values, texts = [*values, None] * 5, [*texts, None] * 5
    variants = [values, texts, pd.array(texts, "string"), pl.Series(texts), pa.array(texts)]
    for array in (pa.array(values).cast(arrow_type) for arrow_type in arrow_types):
        variants += array, pl.Series(array), array.to_pandas(), array.to_pandas(types_mapper=pd.ArrowDtype)
    return variants


DATES = [dt.date(2020, 1, 1), dt.date(2020, 4, 1), dt.date(2021, 10, 1)]
INSTANTS = [dt.datetime(2020, 1, day, 5, 30, tzinfo=dt.UTC) for day in (1, 2, 9)]
UNITS = ("s", "ms", "us", "ns")
VARIANTS = {
    "integers": [
        *create_variants([7, 12, 100], ["007", "12.0", "1e2"], pa.uint8(), pa.int64(), pa.float32()),
        pd.array([7, 12, 100, None] * 5, "Int16"),
        pd.arrays.SparseArray([7, 12, 100, np.nan] * 5),
        pl.Series([7, 12, 100, None] * 5, dtype=pl.Int128),
        [b"007", b"12.0", b"1e2", None] * 5,
    ],
    "decimals": [
        *create_variants([0.1, 2.0, 401.7], ["0.10", "2.00", "401.70"], pa.float32(), pa.float64()),
        *create_variants(
            [Decimal("0.10"), Decimal(2), Decimal("401.7")], ["0.10", "2.00", "401.70"], pa.decimal128(9, 3)
        ),
        pd.array([0.1, 2.0, 401.7, None] * 5, "Float32"),
    ],
    "large integers": [
        *create_variants(
            [2**60 + 1, 2**60 + 2, 2**60 + 7], [str(2**60 + n) for n in (1, 2, 7)], pa.int64(), pa.uint64()
        )[:7],
        pd.array([2**60 + 1, 2**60 + 2, 2**60 + 7, None] * 5, "Int64"),
    ],
    "booleans": [
        *create_variants([True, False, True], ["TRUE", "FALSE", "TRUE"], pa.bool_(), pa.int8()),
        pd.array([True, False, True, None] * 5, "boolean"),
    ],
    "dates": [
        *create_variants(DATES, map(str, DATES), pa.date32(), *map(pa.timestamp, UNITS)),
        *(pd.PeriodIndex([*DATES, None] * 5, freq=frequency) for frequency in "DMQ"),
    ],
    "instants": create_variants(
        INSTANTS,
        map(str, INSTANTS),
        pa.timestamp("us"),
        pa.timestamp("ns", "Asia/Tokyo"),
        pa.timestamp("s", "UTC"),
    ),
    "times": create_variants(
        [dt.time(0, 5), dt.time(9), dt.time(13, 45)],
        ["00:05", "09:00", "13:45"],
        pa.time32("s"),
        pa.time64("ns"),
    ),
    "durations": create_variants(
        [dt.timedelta(hours=hours) for hours in (-1, 2, 50)],
        ["-1 days +23:00:00", "0 days 02:00:00", "2 days 02:00:00"],
        *map(pa.duration, UNITS),
    ),
}


@pytest.mark.parametrize("categorical", [[], ["a"]], ids=["numeric", "categorical"])
@pytest.mark.parametrize("kind", VARIANTS)
def test_encoding_is_independent_of_library_and_dtype(kind, categorical):
    variants = VARIANTS[kind]
    reference = encode_column(fit_encoder(variants[0], categorical=categorical), variants[0])
    for training in variants:
        encoder = fit_encoder(training, categorical=categorical)
        expected = encode_column(encoder, training)
        assert len(np.unique(expected, axis=0)) == (3 if kind == "booleans" else 4)
        assert expected.min() >= 0 if categorical else np.allclose(expected, reference, atol=1e-6)
        for column in (variants[0], training[:4], *variants[5:]):
            assert_allclose(encode_column(encoder, column), expected[: len(column)], atol=1e-6)


@pytest.mark.parametrize(
    "values", [["b", "a", None], [5, 2**60 + 1, None], [0.5, 0.1, None], [*DATES[:2], None]], ids=str
)
def test_dictionary_columns_are_decoded(values):
    dictionary = pa.array(values * 2).dictionary_encode()
    for column in (
        dictionary,
        pd.Categorical(pd.array(values * 2)),
    ):
        encoder = fit_encoder(column)
        assert len(encoder.features) == 3
        assert_array_equal(encode_column(encoder, column), encode_column(encoder, values * 2))
        assert get_categories(encoder, column) == [str(value or "") for value in values * 2]


def test_categorical_dtypes_of_numbers_are_one_hot():
    codes = ["1", "2"] * 2
    for column in (
        pl.Series(codes, dtype=pl.Categorical),
        pl.Series(codes, dtype=pl.Enum(["2", "1"])),
        pd.Categorical(codes, ordered=True),
    ):
        assert get_categories(fit_encoder(column), column) == codes


def test_arrow_record_batches_and_integer_labels_are_read():
    encoder = nn.TableEncoder()
    encoder._fit_columns("x", pd.DataFrame({1: [1, 3] * 2, 0: list("abab")}), None)
    assert encoder._encode_input("x", pa.record_batch({"0": ["b"], "1": [3]})).tolist() == [[1, 1]]


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv, pyarrow.csv.read_csv])
def test_prediction_file_may_infer_other_dtypes(read_csv):
    header, rows = b"code,insured,town\n", b"250.00,TRUE,Oslo\n401.10,FALSE,N/A\n"
    model = fit_model(read_csv(io.BytesIO(header + (rows + b"V45,maybe,Lima\n") * 2)))
    actual = model.predict(read_csv(io.BytesIO(header + rows)), layer=0)
    assert [[model[0].features[index] for index in np.flatnonzero(row)] for row in actual] == [
        ["code is 250.00", "insured is TRUE", "town is Oslo"],
        ["code is 401.10", "insured is FALSE", "town is missing"],
    ]


@pytest.mark.parametrize(
    "codes",
    [
        ["1_12", "11_2"],
        ["1e5", "10e4"],
        ["1E400", "2E400"],
        ["007", "7"],
        ["1.1", "1.10", "1.0"],
        ["us", "US"],
        ["NA", "None", None],
        [2**70 + 1, 2**70 + 2],
        [5, 2**60 + 1, 2**60 + 2],
        np.array([4111111111111111, 4111111111111112, 5500000000000004]),
        ["5", "12345678901234567891", "12345678901234567892"],
    ],
    ids=str,
)
def test_distinct_codes_have_distinct_encodings(codes):
    assert len(np.unique(encode_column(fit_encoder(np.tile(codes, 3)), codes), axis=0)) == len(codes)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_large_integers_are_centered_before_rounding(dtype):
    offsets = np.arange(200)
    values = offsets.astype(dtype) + (np.iinfo(dtype).max - 1000)
    actual = encode_column(fit_encoder(values), values)[:, 0]
    assert_allclose(actual, (offsets - offsets.mean()) / offsets.std(), atol=1e-6)


def test_text_matches_other_letter_case_and_padding_unless_training_has_both():
    encoder = fit_encoder(["Straße", "us", "US", "012", "1.1", "007"] * 3 + ["7", "STRASSE"])
    actual = get_categories(encoder, ["strasse", "STRASSE", "us", "US", "12", "7", "1.10"])
    assert actual == ["Straße", "Straße", "us", "US", "012", None, None]
    with pytest.raises(ValueError, match=r"'a' of x has 'Us', which matches several categories"):
        encode_column(encoder, ["Us"])
    assert get_categories(fit_encoder(list("aaaAA"), max_categories=1), list("aA")) == ["a", None]


def test_third_letter_case_in_validation_rows_is_unknown():
    frame = create_frame(["us", "US"] * 4 + ["Us"] * 2)
    assert not fit_model(frame, validation=nn.Tail(0.2)).predict(frame, layer=0)[-1].any()


def test_number_that_matches_several_codes_is_rejected():
    for codes, column in ((["1.1", "1.10"], np.array([1.1])), ([2**24, 2**24 + 1], np.float32([2**24]))):
        with pytest.raises(ValueError, match="matches several categories"):
            encode_column(fit_encoder(codes * 2, categorical=["a"]), column)


def test_text_and_numbers_in_one_column_share_categories():
    encoder = fit_encoder(["250.00", 250.0, "V45", "V45"])
    assert get_categories(encoder, [250, "250.00"]) == ["250.00", "250.00"]


@pytest.mark.parametrize(
    "date_format",
    [
        *(
            "%Y-%m",
            "%Y/%m",
            "%m/%Y",
            "%Y/%m/%d",
            "%Y.%m.%d",
            "%YM%m",
            "%b %Y",
            "%B-%Y",
            "%Y %b %d",
            "%G-W%V-%u",
        ),
        *(
            "%d %b %Y",
            "%d%b%Y",
            "%dst %B %Y",
            "%b %d, %Y",
            "%A, %B %d, %Y",
            "%Y年%m月%d日",
            "%YQ{}",
            "Q{} %Y",
        ),
        *("%Y-%m-%d %H:%M:%S UTC", "%a %b %d %H:%M:%S %Y", "%a, %d %b %Y %H:%M:%S GMT", "%Y%m%dT%H%M%SZ"),
        *("%b %d, %Y at %I:%M %p", "%d/%b/%Y:02:30:00 +0230"),
    ],
)
def test_unambiguous_date_formats_are_parsed(date_format):
    texts = [date.strftime(date_format).format(date.month // 3 + 1) for date in DATES]
    assert_array_equal(encode_column(fit_encoder(texts), texts), encode_column(fit_encoder(DATES), DATES))


def test_clock_and_duration_formats_are_parsed():
    encoder = fit_encoder(["00:05", "9:00", "13:45:30"])
    expected = encode_column(encoder, [dt.time(0, 5), dt.time(9), dt.time(13, 45, 30)])
    for texts in (["12:05 AM", "9am", "1:45:30 p.m."], ["PT5M", "P0DT9H", "0 days 13:45:30"]):
        assert_array_equal(encode_column(encoder, texts), expected)


@pytest.mark.parametrize(
    "template",
    [
        *(
            "{}/02/2024",
            "02/{}/24 1:30 PM",
            "{}.02.2024",
            "{}-Jan-05",
            "Jan-{}",
            "{}. März 2024",
            "{} de enero de 2024",
        ),
        *(
            "2024-01-{} 10:00 EST",
            "Jan {}, 2024 10:00 PST",
            "{},5",
            "1,0{}",
            "1 0{},50 €",
            "(${})",
            "USD {}",
            "{} kg",
        ),
    ],
)
def test_ambiguous_formats_are_rejected(template):
    texts = [template.format(number) for number in range(10, 28)] * 2
    for column in (texts, [*texts, "unknown"]):
        with pytest.raises(ValueError, match="'a' of x has numbers or dates as text"):
            fit_encoder(column)


@pytest.mark.parametrize(
    "column",
    [
        ["1", "2", "3"] * 10 + ["oops", "oops"],
        ["1", "2", "oops"],
        [*range(70), *["refused"] * 100],
        [*DATES * 2, "never", "never"],
        [*DATES, 43831],
        [*map(str, range(200)), "007"],
    ],
)
def test_invalid_value_does_not_make_a_column_categorical(column):
    with pytest.raises(ValueError, match=r"'a' of x.*categorical="):
        fit_encoder(column)


@pytest.mark.parametrize(
    "column",
    [
        ["1", "2", "3", "4+"],
        ["36 months", "60 months"],
        ["0-17", "18-25", "26-35"],
        ["1.2.3", "1.10.0"],
        ["Jan", "May"],
        ["Windows 2000", "Windows 10"],
        [f"{row}{seat}" for row in range(1, 20) for seat in "ABC"],
    ],
)
def test_categories_with_digits_remain_categories(column):
    assert fit_encoder(column * 2).columns["a"]["categories"] == sorted(column)


def test_numbers_in_several_formats_remain_numeric():
    texts = ["2", "2.0", "1.5", "1.50", "\N{MINUS SIGN}3", "\uff14\uff0e\uff15", "6\0"] * 3
    assert fit_encoder(texts).columns == fit_encoder(np.array([2, 2, 1.5, 1.5, -3, 4.5, 6] * 3)).columns


COLUMNS_BY_KIND = {
    "number": np.array([20.5, 31]),
    "boolean": np.array([True, False]),
    "datetime": np.array(DATES[:2], "M8[s]"),
    "duration": np.array([30, 50], "m8[h]").astype("m8[s]"),
    "time": np.array([dt.time(9), dt.time(10)]),
    "text": np.array(["Oslo", "Lima"], object),
}


@pytest.mark.parametrize("categorical", [[], ["a"]], ids=["inferred", "categorical"])
@pytest.mark.parametrize("kind", COLUMNS_BY_KIND)
def test_change_of_kind_is_rejected(kind, categorical):
    encoder = fit_encoder(np.tile(COLUMNS_BY_KIND[kind], 2), categorical=categorical)
    for column in (column for other, column in COLUMNS_BY_KIND.items() if other != kind):
        for variant in (column, column.tolist()):
            with pytest.raises(ValueError, match=rf"'a' of x held .*{kind}.* in fit"):
                encode_column(encoder, variant)


@pytest.mark.parametrize("kind", COLUMNS_BY_KIND)
def test_every_missing_value_has_the_same_encoding(kind):
    encoder = fit_encoder([*COLUMNS_BY_KIND[kind].tolist(), None] * 2)
    nulls = [
        np.nan,
        np.float32("nan"),
        Decimal("NaN"),
        pd.NA,
        pd.NaT,
        np.datetime64("NaT", "s"),
        " ",
        "<NA>",
        "?",
    ]
    nulls += np.timedelta64("NaT", "s"), "#DIV/0!"
    arrays = [
        np.array([np.nan]),
        np.array(["NaT"], "M8[s]"),
        pl.Series([None]),
        pa.nulls(1),
        pd.array([None], "Int8"),
    ]
    for column in (*([null] for null in nulls), *arrays):
        assert_array_equal(encode_column(encoder, column), encode_column(encoder, [None]))


@pytest.mark.parametrize("categorical", [[], ["a"]], ids=["numeric", "categorical"])
def test_missing_argument_matches_by_value(categorical):
    expected = fit_encoder(np.array([3, 5, np.nan] * 2), categorical=categorical)
    for column in (
        np.array([3, 5, -999] * 2),
        np.float32([3, 5, -99.9] * 2),
        ["3", "5", "-999.0", "3", "5", "NONE!"],
    ):
        encoder = fit_encoder(column, categorical=categorical, missing=["-999", "-99.9", "none!"])
        assert_array_equal(encode_column(encoder, column), encode_column(expected, [3, 5, None] * 2))


@pytest.mark.parametrize(
    "values",
    [[0.3, 0.1 + 0.2], [0.3, float(np.float32(0.3))], np.float32([0.3, 0.30000004]), ["0.3", str(0.1 + 0.2)]],
    ids=str,
)
def test_rounding_errors_do_not_count_as_variation(values):
    assert encode_column(fit_encoder(np.tile(values, 3)), [0.31]) == 0


@pytest.mark.parametrize("row_count", [1, 2, 3, 5, 101])
def test_values_of_a_single_row_are_not_stored(row_count):
    phones = np.random.default_rng(0).integers(10**9, 10**10, row_count)
    emails = [f"user{index}@example.org" for index in range(row_count)]
    sparse = [phones[0]] + [None] * (row_count - 1)
    frame = pd.DataFrame({"phone": phones, "email": emails, "sparse": sparse, "date": phones.astype("M8[s]")})
    columns = fit_model(frame)[0].columns
    text = json.dumps(columns) + str(columns["phone"]["mean"] + columns["phone"]["deviation"])
    assert not any(str(value) in text for value in (*phones, "example.org"))


def test_frame_of_unique_values_still_trains(tmp_path):
    frame = pd.DataFrame({"email": ["a@example.org", "b@example.org"], "name": ["Ada", "Bo"]})
    assert save_and_reload(fit_model(frame), tmp_path).predict(frame, layer=0).tolist() == [[0], [0]]


@pytest.mark.parametrize("column", [pl.Series([[1], [2]]), pl.Series([{"b": 1}] * 2), pa.array([[1], [2]])])
def test_nested_columns_are_rejected(column):
    with pytest.raises(TypeError, match="'a' of x must hold scalar values"):
        fit_encoder(column)


STATISTICS = {"median": 1.0, "mean": 1.0, "deviation": 2.0, "had_gaps": False}


@pytest.mark.parametrize(
    "entry",
    [
        [],
        {"mean": 1.0, "deviation": 2.0, "had_gaps": False},
        *(STATISTICS | {"mean": value} for value in (np.nan, np.inf, "1", None, True, 10**400)),
        *(
            STATISTICS | change
            for change in ({"deviation": -1.0}, {"had_gaps": 2}, {"kinds": []}, {"extra": 1})
        ),
        *({"categories": value} for value in ([], "ab", [1], ["a", "a"], [["a"]])),
        {"categories": ["a"], "kinds": ["text"]},
    ],
)
def test_invalid_columns_are_rejected(entry):
    with pytest.raises((ValueError, TypeError), match=r"TableEncoder\.columns"):
        nn.TableEncoder().columns = {"a": entry}


def test_encoding_follows_replaced_state_and_does_not_add_attributes():
    frame = pd.DataFrame({"a": list("xxyy"), "b": list("uuuu")})
    other = fit_model(frame.assign(a=[1, 1, 2, None], b=list("uuvv")))[0]
    model = fit_model(frame.assign(b=list("uuvv")))
    attributes = dict(vars(model[0]))
    expected = model.predict(frame)
    assert vars(model[0]) == attributes
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_array_equal(clone.predict(frame), expected)
    model[0].missing = ["u"]
    assert not model.predict(frame, layer=0)[:, 2:].any()
    model[0].missing = []
    model[0].columns = other.columns
    assert model.predict(frame.assign(a=None), layer=0)[0, 1:].tolist() == [1, 1, 0]


def test_program_is_recompiled_for_another_one_hot_layout():
    frame = pd.DataFrame({"a": list("xxyy"), "b": list("uuuu")})
    model = fit_model(frame)
    model.predict(frame, layer=0)
    model[0].columns = {"a": STATISTICS, "b": {"categories": ["t", "u"]}}
    assert model.predict(frame.assign(a=5), layer=0)[0].tolist() == [2, 0, 1]


def test_columns_of_version_0_2_encode_as_in_that_version():
    encoder = nn.TableEncoder(missing=["-999"])
    encoder.columns = {
        "age": STATISTICS,
        "day": STATISTICS | {"mean": 1577880000.0, "deviation": 43200.0},
        "town": {"categories": ["", "012", "Oslo"]},
        "rate": {"categories": ["0.10000000149011612", "0.20000000298023224"]},
        "stamp": {"categories": ["1577836800000000000", "1577923200000000000"]},
    }
    days = np.array(["2020-01-01", "2020-01-02", "2020-01-01"], "M8[ns]")
    columns = {"age": [-999, np.nan, 3], "town": ["OSLO", "12", None], "rate": np.float32([0.1, 0.2, 0.3])}
    actual = encoder._encode_input("x", pd.DataFrame(columns | {"day": days, "stamp": days}))
    assert actual.tolist() == [[-500, -1, -1, 3, 5], [0, 1, 1, 4, 6], [1, -1, 0, -1, 5]]
    encoder.columns = {"a": {"categories": ["", "2020-01-01 14:30:00+09:00", "Oslo"]}}
    assert get_categories(encoder, pa.array(["Oslo", None]).dictionary_encode()) == ["Oslo", ""]
    assert encode_column(encoder, pd.Series(INSTANTS[:1]).dt.tz_convert("Asia/Tokyo")) == 1


def test_null_matches_a_placeholder_that_another_reader_kept_as_text():
    text = "id,level\n" + "1,None\n2,Low\n3,High\n" * 4
    frame = pl.read_csv(io.StringIO(text))
    model = nn.Sequential(nn.TableEncoder(), nn.Dense(1))
    model.fit(frame, np.zeros(12), loss="mse", epochs=0)
    assert_array_equal(model.predict(pd.read_csv(io.StringIO(text))), model.predict(frame))
