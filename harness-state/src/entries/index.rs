//! A BM25 index of one directory's entries. A query reads only the postings of its terms.

use std::collections::HashMap;

use rust_stemmers::{Algorithm, Stemmer};

const SATURATION: f32 = 1.2;
const LENGTH_WEIGHT: f32 = 0.75;
const STOP_WORDS: &str = "a about all also an and any are as at be but by can could did do does for from get had has have \
    how i if in into is it its just me my no not of on or our please should so some that the their them then there \
    these they this to up us was we were what when where which who why will with would you your";

#[derive(Default)]
pub struct SearchIndex {
    /// The index in `postings` of each term.
    term_indices: HashMap<String, usize>,
    /// Caches the index in `postings` of each unstemmed word, because stemming dominates the indexing time.
    word_indices: HashMap<String, Option<usize>>,
    /// For each term, the slots that contain it, with the term's frequency in each.
    postings: Vec<Vec<(u32, u16)>>,
    lengths: Vec<u32>,
    total_length: u64,
}

/// Returns the stemmed words of `text`, without stop words.
pub fn extract_terms(text: &str) -> Vec<String> {
    split_words(&text.to_lowercase()).filter_map(stem_word).collect()
}

/// Splits `text` into words. In scripts that use no spaces, each character is a word.
fn split_words(text: &str) -> impl Iterator<Item = &str> {
    let is_unspaced = |c: char| matches!(c, '\u{3040}'..='\u{9fff}');
    text.split(|c: char| !c.is_alphanumeric()).flat_map(move |word| word.split_inclusive(is_unspaced))
}

fn stem_word(word: &str) -> Option<String> {
    let is_stop_word = word.len() <= 6 && STOP_WORDS.split(' ').any(|stop_word| stop_word == word);
    if is_stop_word { None } else { Some(Stemmer::create(Algorithm::English).stem(word).into()) }
}

impl SearchIndex {
    /// Indexes `text` in the next slot.
    pub fn push(&mut self, text: &str) {
        let slot = self.lengths.len() as u32;
        let term_indices: Vec<_> =
            split_words(&text.to_lowercase()).filter_map(|word| self.intern_word(word)).collect();
        self.postings.resize(self.term_indices.len(), Vec::new());
        self.lengths.push(term_indices.len() as u32);
        self.total_length += term_indices.len() as u64;
        for term_index in term_indices {
            let postings = &mut self.postings[term_index];
            match postings.last_mut().filter(|(last_slot, _)| *last_slot == slot) {
                Some((_, count)) => *count = count.saturating_add(1),
                None => postings.push((slot, 1)),
            }
        }
    }

    fn intern_word(&mut self, word: &str) -> Option<usize> {
        self.word_indices.get(word).copied().unwrap_or_else(|| {
            let next_index = self.term_indices.len();
            let term_index = stem_word(word).map(|term| *self.term_indices.entry(term).or_insert(next_index));
            self.word_indices.insert(word.into(), term_index);
            term_index
        })
    }

    /// Returns the score of each slot, which is 0 if the slot shares no term with `query`.
    pub fn compute_scores(&self, query: &[String]) -> Vec<f32> {
        let mut scores = vec![0.0; self.lengths.len()];
        let slot_count = self.lengths.len() as f32;
        let mean_length = (self.total_length as f32 / slot_count).max(1.0);
        for postings in query.iter().filter_map(|word| Some(&self.postings[*self.term_indices.get(word)?])) {
            let inverse_frequency =
                (1.0 + (slot_count - postings.len() as f32 + 0.5) / (postings.len() as f32 + 0.5)).ln();
            for &(slot, count) in postings {
                let length_factor =
                    1.0 - LENGTH_WEIGHT + LENGTH_WEIGHT * self.lengths[slot as usize] as f32 / mean_length;
                scores[slot as usize] += inverse_frequency * f32::from(count) * (SATURATION + 1.0)
                    / (f32::from(count) + SATURATION * length_factor);
            }
        }
        scores
    }
}
