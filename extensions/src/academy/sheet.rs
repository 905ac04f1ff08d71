//! Reads cards from CSV, TSV and Anki's plain-text export. Pure.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use super::anki::{expand_cloze, html_to_text, parse_directives};
use super::file::format_excerpt;
use super::merge::ImportedCard;

const SEPARATORS: [(&str, u8); 6] =
    [("tab", b'\t'), ("comma", b','), ("semicolon", b';'), ("pipe", b'|'), ("colon", b':'), ("space", b' ')];
/// The number of leading `SEPARATORS` that are auto-detected. Colons and spaces are too common in text.
const DETECTABLE_SEPARATOR_COUNT: usize = 4;
const QUESTION_HEADERS: [&str; 9] =
    ["question", "questions", "front", "q", "term", "word", "prompt", "frage", "pregunta"];
const ANSWER_HEADERS: [&str; 10] =
    ["answer", "answers", "back", "a", "definition", "meaning", "translation", "antwort", "respuesta", "réponse"];
/// Overrides for format detection. A column is a 1-based number or a name in the header.
#[derive(Default)]
pub struct Options {
    pub separator: Option<String>,
    pub header: Option<bool>,
    pub question: Option<String>,
    pub answer: Option<String>,
    pub encoding: Option<String>,
    pub html: bool,
}

struct Row {
    line: usize,
    cells: Vec<String>,
}

/// Returns the cards in `bytes`, and warnings about the rows and columns that were skipped.
pub fn parse_cards(bytes: &[u8], options: &Options) -> Result<(Vec<ImportedCard>, Vec<String>), String> {
    if bytes.starts_with(b"PK\x03\x04") || bytes.trim_ascii().is_empty() {
        return Err("it is empty, or a workbook or Anki package; save or export it as CSV or plain text".into());
    }
    let encoding = options.encoding.as_deref().unwrap_or("utf-8");
    let (text, _, has_decoding_errors) = encoding_rs::Encoding::for_label(encoding.as_bytes())
        .ok_or("that encoding is unknown; try windows-1252")?
        .decode(bytes);
    if has_decoding_errors || text.contains('\0') {
        return Err(format!(
            "it is not {encoding} text; save it as CSV UTF-8, or name its encoding, as in `--encoding windows-1252`"
        ));
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (header_directives, body) = parse_directives(&text);
    let get_directive = |key: &str| header_directives.iter().find(|(name, _)| name == key).map(|(_, value)| *value);
    let directive_line_count = text[..text.len() - body.len()].lines().count();
    let separator = match options.separator.as_deref().or(get_directive("separator")) {
        Some(option_value) => parse_separator(option_value)?,
        None => detect_separator(body)?,
    };
    let mut rows = parse_rows(body, separator, directive_line_count);
    let mut warnings = Vec::new();
    if let Some(last) = rows
        .last()
        .filter(|row| row.cells.last().is_some_and(|cell| cell.contains('\n')) && body.matches('"').count() % 2 == 1)
    {
        return Err(format!(
            "line {}: a quote is never closed, so the rest of the file would be one card; close it or double it",
            last.line
        ));
    }
    let is_html = options.html || get_directive("html").is_some_and(|value| value.trim().eq_ignore_ascii_case("true"));
    let get_directive_column = |key: &str| get_directive(key)?.trim().parse::<usize>().ok()?.checked_sub(1);
    let metadata_columns = ["notetype column", "deck column", "tags column", "guid column"].map(get_directive_column);
    let is_anki = header_directives.iter().any(|(key, _)| key != "separator");

    // A title row can also have two cells, so a header in the first five rows marks the rows above it as titles.
    let first = rows
        .iter()
        .take(5)
        .position(Row::is_header)
        .or_else(|| rows.iter().position(|row| is_anki || row.count_nonempty_cells() >= 2));
    let first =
        first.ok_or("no row has both a question and an answer; if it has another separator, give `--separator`")?;
    warnings.extend(
        rows.drain(..first).map(|row| {
            format!("Left out line {}, as a title: {}", row.line, format_excerpt(row.cells.join(" ").trim()))
        }),
    );
    let has_header = match options.header {
        None if is_anki => false,
        None if options.question.as_ref().is_some_and(|name| name.parse::<usize>().is_err()) => true,
        None if !rows[0].is_header() && rows[0].is_possible_header(&rows[1..]) => {
            return Err(format!(
                "line {} ({}) may be a header or a card; give `--header` or `--no-header`",
                rows[0].line,
                format_excerpt(&rows[0].cells.join(", "))
            ));
        }
        option_value => option_value.unwrap_or(rows[0].is_header()),
    };
    let header = if has_header {
        Some(rows.remove(0))
    } else {
        get_directive("columns").and_then(|names| parse_rows(names, separator, 0).pop())
    };
    let width = match &header {
        Some(header) if has_header => header.cells.len(),
        _ => usize::MAX,
    };
    if let Some(row) = rows.iter().find(|row| (width..row.cells.len()).any(|column| !row.cell(column).is_empty())) {
        return Err(format!(
            "line {} has more cells than the header; put quotes around a text that has the separator in it",
            row.line
        ));
    }
    let find_named_column = |names: &[&str]| header.as_ref()?.find_column(names);
    let id_column = metadata_columns[3].or(find_named_column(&["id"]));
    let source_column = find_named_column(&["source", "sources"]);
    let is_field = |column: &usize| {
        !metadata_columns.contains(&Some(*column)) && ![id_column, source_column].contains(&Some(*column))
    };
    let fields = Vec::from_iter(
        rows.iter()
            .flat_map(|row| (0..row.cells.len()).filter(|position| !row.cell(*position).is_empty()))
            .filter(is_field)
            .collect::<BTreeSet<_>>(),
    );
    let resolve_column = |option_value: &Option<String>, names: &[&str], field_index: usize| {
        if let Some(option_value) = option_value {
            let numbered_column = option_value.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
            let column = numbered_column.or(find_named_column(&[&option_value.to_lowercase()]));
            return column.ok_or(format!("there is no column `{option_value}`; give its number, from 1"));
        }
        let positional_column = if is_anki || fields.len() == 2 { fields.get(field_index).copied() } else { None };
        let empty_column = (is_anki || rows.is_empty()).then_some(usize::MAX);
        find_named_column(names).or(positional_column).or(empty_column).ok_or(format!(
            "it has {} columns, and no header names the question and the answer; give them, as in `--question 1 --answer 2`",
            fields.len()
))
    };
    let question = resolve_column(&options.question, &QUESTION_HEADERS, 0)?;
    let answer = resolve_column(&options.answer, &ANSWER_HEADERS, 1)?;
    if question == answer {
        return Err("the question and the answer would be one column; give both `--question` and `--answer`".into());
    }
    let unused: Vec<_> = fields
        .iter()
        .filter(|column| ![question, answer].contains(column))
        .map(|column| (column + 1).to_string())
        .collect();
    if !unused.is_empty() {
        warnings.push(format!("Left out column {}.", unused.join(", ")));
    }

    let mut cards = Vec::new();
    for row in &rows {
        let get_text = |column| if is_html { html_to_text(row.cell(column)) } else { row.cell(column).to_owned() };
        let get_nonempty_cell =
            |column: Option<usize>| Some(row.cell(column?).to_owned()).filter(|cell| !cell.is_empty());
        for (id_suffix, question, answer) in expand_cloze(get_text(question), get_text(answer)) {
            if question.is_empty() || answer.is_empty() {
                warnings.push(format!(
                    "Left out line {}, which lacks a question or an answer: {}",
                    row.line,
                    format_excerpt(&(question + &answer))
                ));
            } else {
                cards.push(ImportedCard {
                    id: get_nonempty_cell(id_column).map(|id| id + &id_suffix),
                    question,
                    answer,
                    sources: Vec::from_iter(get_nonempty_cell(source_column)),
                });
            }
        }
    }
    if let Some(card) = cards.first()
        && !has_header
        && !is_anki
        && options.header.is_none()
    {
        warnings.push(format!(
            "The first row ({}) was read as a card; `--header` says that it is none.",
            format_excerpt(&card.question)
        ));
    }
    if cards.is_empty() { Err("it holds no cards".into()) } else { Ok((cards, warnings)) }
}

impl Row {
    fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", |cell| cell.trim())
    }

    fn count_nonempty_cells(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    fn find_column(&self, names: &[&str]) -> Option<usize> {
        self.cells.iter().position(|cell| names.contains(&cell.trim().trim_end_matches(':').to_lowercase().as_str()))
    }

    fn is_header(&self) -> bool {
        self.find_column(&QUESTION_HEADERS).is_some() && self.find_column(&ANSWER_HEADERS).is_some()
    }

    /// Returns whether all cells are alphabetic, and either one is a header keyword or all `other_rows` are questions.
    fn is_possible_header(&self, other_rows: &[Self]) -> bool {
        let has_question_mark = |row: &Self| row.cells.iter().any(|cell| cell.contains('?'));
        let is_alphabetic = self.cells.iter().all(|cell| cell.trim().chars().all(char::is_alphabetic));
        is_alphabetic
            && (self.find_column(&["question", "answer", "front", "back"]).is_some()
                || other_rows.len() > 1 && other_rows.iter().all(has_question_mark))
    }
}

fn parse_separator(option_value: &str) -> Result<u8, String> {
    let named =
        SEPARATORS.iter().find(|(name, _)| name.eq_ignore_ascii_case(option_value.trim())).map(|(_, byte)| *byte);
    match option_value.as_bytes() {
        [byte] => Ok(*byte),
        br"\t" => Ok(b'\t'),
        _ => named.ok_or(format!("`{option_value:.20}` is no separator; give one character, or tab")),
    }
}

/// Ranks separators by: yields a header; is a tab that splits most rows; rows split; rows of equal width.
fn detect_separator(body: &str) -> Result<u8, String> {
    let score_separator = |&(name, separator): &(&'static str, u8)| {
        let rows = parse_rows(&body[..body.floor_char_boundary(1 << 16)], separator, 0);
        let split: Vec<_> =
            rows.iter().filter(|row| row.count_nonempty_cells() >= 2).map(|row| row.cells.len()).collect();
        let modal_row_count =
            (2..12).map(|width| split.iter().filter(|cells| **cells == width).count()).max().unwrap_or(0);
        (
            (
                rows.iter().take(5).any(Row::is_header),
                separator == b'\t' && split.len() * 2 > rows.len(),
                split.len(),
                modal_row_count,
            ),
            name,
            separator,
        )
    };
    let mut scores: Vec<_> = SEPARATORS[..DETECTABLE_SEPARATOR_COUNT].iter().map(score_separator).collect();
    scores.sort();
    match &scores[DETECTABLE_SEPARATOR_COUNT - 2..] {
        [(second, other, _), (best, name, _)] if best == second && best.2 > 0 => Err(format!(
            "both {name}s and {other}s split every row; give `--separator {name}` or `--separator {other}`"
        )),
        _ => Ok(scores[DETECTABLE_SEPARATOR_COUNT - 1].2),
    }
}

/// Parses `text` into rows and omits the empty ones. `line_offset` is added to each line number.
fn parse_rows(text: &str, separator: u8, line_offset: usize) -> Vec<Row> {
    // A hand-written TSV uses quotes literally, which a field such as `"Hello" in French` indicates.
    static LITERAL_QUOTE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?m)(?:^|\t)"[^"\t\n]+"[^"\t\n]"#).expect("the pattern is valid"));
    let is_quoted = separator != b'\t' || !LITERAL_QUOTE.is_match(text);
    let reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .quoting(is_quoted)
        .delimiter(separator)
        .from_reader(text.as_bytes());
    let to_row = |record: csv::StringRecord| {
        // The reader reports a record's position at the blank lines that precede it, so those lines are added.
        let line = record.position().map_or(0, |position| {
            position.line() as usize
                + text[position.byte() as usize..].bytes().take_while(|byte| *byte == b'\n').count()
        });
        Row { line: line_offset + line, cells: record.iter().map(Into::into).collect() }
    };
    reader.into_records().flatten().map(to_row).filter(|row| row.count_nonempty_cells() > 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_card_pairs(bytes: impl AsRef<[u8]>) -> Result<Vec<[String; 2]>, String> {
        Ok(parse_cards(bytes.as_ref(), &Options::default())?
            .0
            .into_iter()
            .map(|card| [card.question, card.answer])
            .collect())
    }

    #[test]
    fn all_supported_formats_yield_the_same_cards() {
        let tsv = "Café?\t\"Yes,\nit is\"\n1 < 2?\tSo; true\n";
        for contents in [
            b"Caf\xc3\xa9?,\"Yes,\nit is\"\n1 < 2?,So; true".into(),
            "\u{feff}My deck;;\r\n;;\r\nANSWER;Question;Tag\r\n\"Yes,\r\nit is\";Café?;x\r\n\r\n\"So; true\";1 < 2?;\r\n".into(),
            "sep=|\nCafé?|\"Yes,\nit is\"\n1 < 2?|So; true".into(),
            "#separator:tab\n#html:true\n#guid column:1\n#tags column:4\n\"a#\"\t<b>Caf&eacute;</b>?\tYes,<br>it&nbsp;is\tt\nb\t1 &lt; 2?\t<div>So; true</div>\t".into(),
            format!("\u{feff}{tsv}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
        ] {
            assert_eq!(parse_card_pairs(contents).unwrap(), [["Café?", "Yes,\nit is"], ["1 < 2?", "So; true"]]);
        }
        let cloze = parse_card_pairs("#html:false\n{{c1::Paris::city}} is {{c2::big}}\t").unwrap();
        assert_eq!(cloze, [["[city] is big", "Paris is big"], ["Paris is […]", "Paris is big"]]);
        assert_eq!(parse_card_pairs("\"Hello\" in French\tbonjour").unwrap(), [["\"Hello\" in French", "bonjour"]]);
    }

    #[test]
    fn the_error_for_an_ambiguous_sheet_names_the_option_or_cause() {
        for (contents, option) in [
            (&b"a,b;c\nd,e;f"[..], "--separator"),
            (b"1,x,y\n2,z,w", "--question"),
            (b"Ask,Reply\nWhy?,So\nHow?,Thus", "--header"),
            (b"Question,Answer\na,one, two", "more cells"),
            (b"caf\xe9,x", "--encoding"),
            (b"x,y\n\nz,\"w\nv,u", "line 3"),
        ] {
            assert!(parse_card_pairs(contents).unwrap_err().contains(option), "{option}");
        }
    }

    #[test]
    fn mutated_files_are_rejected_or_yield_complete_cards() {
        let samples = [
            "Deck;\r\nFront;Back\r\n\"a\r\nb\";c\r\n",
            "#separator:tab\n#html:true\n#guid column:1\ng\t<b>{{c1::é::h}}</b>\t&lt;<br>x\n",
            "a,b\nc,d",
        ];
        for text in agentd_testkit::generate_mutations(&samples, 3000) {
            assert!(
                parse_card_pairs(&text).unwrap_or_default().iter().flatten().all(|side| !side.trim().is_empty()),
                "{text:?}"
            );
        }
    }

    #[test]
    fn cards_round_trip_through_csv() {
        let sides = agentd_testkit::generate_mutations(&["What is it, then?", "It; \"is\"\nthis"], 600)
            .map(|side| side.replace(['\r', '\0', '\x1b', '\u{feff}'], ""));
        for (number, sides) in Vec::from_iter(sides.map(|side| format!("x{side}x"))).chunks(6).enumerate() {
            let mut contents = csv::WriterBuilder::new().delimiter(b",;\t"[number % 3]).from_writer(Vec::new());
            contents.write_record(["Front", "Back"]).unwrap();
            for card in sides.chunks(2) {
                contents.write_record(card).unwrap();
            }
            assert_eq!(parse_card_pairs(contents.into_inner().unwrap()).unwrap().concat(), sides);
        }
    }
}
