//! Whether a value stands in a document's text, however that spells it.

use serde_json::Value;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// How each month's name begins in English, German, French, Spanish, Italian, Portuguese and Dutch.
const MONTHS: [&[&str]; 12] = [
    &["jan", "ene", "gen"],
    &["feb", "fev"],
    &["mar", "maa", "mrz", "mrt"],
    &["apr", "avr", "abr"],
    &["may", "mai", "mag", "mei"],
    &["jun", "juin", "giu"],
    &["jul", "juil", "lug"],
    &["aug", "aou", "ago"],
    &["sep", "set"],
    &["oct", "okt", "ott", "out"],
    &["nov"],
    &["dec", "dez", "dic"],
];
/// What may stand between the parts of a date.
const FILLERS: [&str; 10] = ["st", "nd", "rd", "th", "of", "de", "er", "day", "年", "月"];

pub struct Evidence {
    words: Vec<String>,
    /// Without their signs, which papers write in many ways.
    amounts: Vec<f64>,
}

/// Runs of digits and of letters, without case or accents. In scripts that have no spaces, each letter is a word.
fn words(text: &str) -> Vec<String> {
    let letters = Vec::from_iter(
        text.nfkd().filter(|it| !is_combining_mark(*it)).flat_map(char::to_lowercase),
    );
    // These are Thai, Lao and Tibetan, and the scripts from Chinese on.
    let is_unspaced = |letter: &char| matches!(letter, '\u{e00}'..'\u{1000}' | '\u{2e80}'..);
    let is_spaced = |letter: &char| letter.is_alphabetic() && !is_unspaced(letter);
    let belong_together =
        |a: &char, b: &char| (a.is_numeric() && b.is_numeric()) || (is_spaced(a) && is_spaced(b));
    letters
        .chunk_by(belong_together)
        .filter(|run| run[0].is_alphanumeric())
        .map(String::from_iter)
        .collect()
}

/// The ways to read digits with separators. `1.234` has two.
fn readings(figure: &str) -> impl Iterator<Item = f64> {
    let digits = |text: &str| String::from_iter(text.chars().filter(char::is_ascii_digit));
    let last = figure.rfind(|it: char| !it.is_ascii_digit()).map(|at| figure.split_at(at));
    let as_whole = last
        .is_none_or(|(whole, rest)| digits(rest).len() == 3 && !whole.starts_with('0'))
        .then(|| digits(figure));
    let with_fraction =
        last.filter(|(whole, rest)| rest.starts_with(['.', ',']) && !whole.contains(&rest[..1]));
    let with_fraction =
        with_fraction.map(|(whole, rest)| format!("{}.{}", digits(whole), digits(rest)));
    as_whole.into_iter().chain(with_fraction).filter_map(|text| text.parse().ok())
}

fn amounts(text: &str) -> Vec<f64> {
    let text = String::from_iter(text.nfkc());
    let is_in_figure = |it: char| it.is_ascii_digit() || ".,'’ ".contains(it);
    let mut amounts = Vec::new();
    for run in text.split(|it| !is_in_figure(it)) {
        let figures = Vec::from_iter(run.split(' '));
        for (index, figure) in figures.iter().enumerate() {
            // A space may part thousands, or two figures.
            let is_group = |next: &&&str| next.bytes().take_while(u8::is_ascii_digit).count() == 3;
            let groups = figures[index + 1..].iter().take(4).take_while(is_group).count();
            let may_go_on = figure.len() <= 3 && figure.bytes().all(|byte| byte.is_ascii_digit());
            for last in index..=index + if may_go_on { groups } else { 0 } {
                let joined = figures[index..=last].join(" ");
                amounts.extend(readings(joined.trim_matches(|it: char| !it.is_ascii_digit())));
            }
            // Commas that make no amount part the cells of a CSV.
            let bare = figure.trim_matches(|it: char| !it.is_ascii_digit());
            if figure.matches(',').count() > 1 && readings(bare).next().is_none() {
                amounts.extend(figure.split(',').filter_map(|cell| cell.parse::<f64>().ok()));
            }
        }
    }
    amounts
}

impl Evidence {
    pub fn new(text: &str) -> Self {
        Self { words: words(text), amounts: amounts(text) }
    }

    /// `None` if there is nothing to look for. Of a list, every value must be there.
    pub fn has(&self, value: &Value) -> Option<bool> {
        let all = |found: Vec<bool>| (!found.is_empty()).then(|| found.iter().all(|&it| it));
        match value {
            Value::Null | Value::Bool(_) => None,
            Value::Number(number) => Some(self.amounts.contains(&number.as_f64()?.abs())),
            Value::String(text) => {
                let wanted = words(text);
                let is_quoted = || self.words.windows(wanted.len()).any(|run| run == wanted);
                (!wanted.is_empty())
                    .then(|| is_quoted() || text.parse().is_ok_and(|date| self.has_date(date)))
            }
            Value::Array(items) => all(items.iter().filter_map(|item| self.has(item)).collect()),
            Value::Object(members) => {
                all(members.values().filter_map(|member| self.has(member)).collect())
            }
        }
    }

    /// Day and month may come in either order, so `03/04/2026` bears out two dates.
    fn has_date(&self, date: jiff::civil::Date) -> bool {
        let is = |word: &str, number: i16| word.len() <= 4 && word.parse() == Ok(number);
        let is_year =
            |word: &str| is(word, date.year()) || (word.len() == 2 && is(word, date.year() % 100));
        let is_day = |word: &str| is(word, date.day().into());
        let names = MONTHS[date.month() as usize - 1];
        let is_month = |word: &str| {
            is(word, date.month().into()) || names.iter().any(|name| word.starts_with(name))
        };
        let words =
            Vec::from_iter(self.words.iter().filter(|word| !FILLERS.contains(&word.as_str())));
        words.array_windows().any(|[a, b, c]| {
            (is_year(a) && is_month(b) && is_day(c))
                || (is_year(c) && ((is_day(a) && is_month(b)) || (is_month(a) && is_day(b))))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(value: Value, there: &[&str], absent: &[&str]) {
        for (texts, expected) in [(there, true), (absent, false)] {
            for text in texts {
                assert_eq!(Evidence::new(text).has(&value), Some(expected), "{value} in {text}");
            }
        }
    }

    #[test]
    fn an_amount_is_found_in_any_countrys_spelling_and_never_within_another() {
        check(
            json!(-1234.5),
            &["$1,234.50.", "1.234,50 €", "(1234.5)", "2 1\u{a0}234,50", "CHF 1'234.50"],
            &["11,234.50", "1234.55", "123450", "1234 5"],
        );
        check(
            json!(310),
            &["total 310.00", "310,-", "No. 7, 310", "7,310.00,12"],
            &["3100", "310.50", "1,310.00", "0.310", "1,234,310.00"],
        );
    }

    #[test]
    fn a_date_is_found_in_figures_or_with_its_months_name() {
        check(
            json!("2026-11-09"),
            &[
                "2026-11-09",
                "9.11.26",
                "11/09/2026",
                "November 9th, 2026",
                "9 de noviembre de 2026",
                "2026年11月9日",
            ],
            &["2026-09-11", "19 November 2026", "9 October 2026", "9.11.2025"],
        );
    }

    #[test]
    fn text_is_found_as_whole_words_and_a_list_only_whole() {
        check(json!("Café Le Pont"), &["CAFE\nle  pont, Paris"], &["Café Le Pontet", "Le Pont"]);
        check(json!("山田商店"), &["株式会社山田商店御中"], &["山本商店"]);
        check(
            json!([{ "item": "Desk", "price": 70, "paid": true }]),
            &["Desk\t70.00"],
            &["Desk\t71.00"],
        );
        assert_eq!(
            [json!(null), json!(true), json!("")].map(|value| Evidence::new("true").has(&value)),
            [None; 3]
        );
    }
}
