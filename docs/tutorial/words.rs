//! Counts the distinct words of a generated text.

fn distinct(text: &str) -> usize {
    let mut seen = Vec::new();
    for word in text.split(' ') {
        if !seen.contains(&word) {
            seen.push(word);
        }
    }
    seen.len()
}

fn generate(words: u64) -> String {
    (0..words).map(|n| format!("w{} ", n * 7919 % 600)).collect()
}

fn main() {
    println!("{}", distinct(&generate(1_000_000)));
}
