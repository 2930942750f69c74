//! A loaded model at work. The whole loop of forward pass and sampling runs here, so that a token costs no round
//! trip to the host.

use kiln_abi::{Backend, Batch, Output, Span};
use kiln_model::Progress;
use kiln_sampling::Sampling;

use crate::failure::Failure;
use crate::protocol::Reply;

/// The most prompt tokens between two signs of life, which are also the chances to cancel.
const PROMPT_PART: usize = 4096;
/// The most rows of logits that are held at once.
const LOGITS_PART: usize = 512;

/// Whoever takes the replies.
pub trait Host {
    /// Fails with [`Failure::Interrupted`] once no more are wanted.
    fn tell(&mut self, reply: Reply) -> Result<(), Failure>;
}

pub struct Session<B> {
    backend: B,
    /// The tokens whose keys and values each sequence holds.
    cached: Vec<Vec<u32>>,
    progress: Vec<Progress>,
    prompt_part: usize,
}

impl<B: Backend> Session<B> {
    pub fn new(backend: B, sequences: usize, rewind: u32) -> Self {
        let progress = vec![Progress::new(rewind); sequences];
        Self { backend, cached: vec![Vec::new(); sequences], progress, prompt_part: PROMPT_PART }
    }

    /// Feeds all of `tokens`, and sends the logits of those from `from` on.
    pub fn logits(&mut self, tokens: &[u32], from: usize, step: bool, host: &mut impl Host) -> Result<(), Failure> {
        self.cached[0].clear();
        for part in tokens.chunks(if step { 1 } else { LOGITS_PART }) {
            let outputs = (self.cached[0].len() + part.len()).saturating_sub(from).min(part.len());
            let Output::Logits(logits) = self.feed(&[(0, part)], outputs, 0)? else { unreachable!("top is 0") };
            if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
                return Err(Failure::NotANumber);
            }
            host.tell(Reply::Logits(logits.len(), logits.to_vec()))?;
        }
        Ok(())
    }

    /// Extends each of `texts` by a token at a time, in step.
    pub fn generate(
        &mut self,
        mut texts: Vec<Vec<u32>>,
        limit: usize,
        stop: &[u32],
        sampling: Sampling,
        host: &mut impl Host,
    ) -> Result<(), Failure> {
        for (sequence, text) in texts.iter().enumerate() {
            self.catch_up(sequence, text, host)?;
        }
        let top = sampling.candidates().unwrap_or(0);
        for _ in 0..limit {
            let fresh: Vec<_> = texts.iter().zip(&self.cached).map(|(text, held)| &text[held.len()..]).collect();
            let output = self.feed(&fresh.into_iter().enumerate().collect::<Vec<_>>(), 1, top)?;
            let tokens = pick(output, &texts, sampling).ok_or(Failure::NotANumber)?;
            texts.iter_mut().zip(&tokens).for_each(|(text, &token)| text.push(token));
            let stopped = tokens.iter().any(|token| stop.contains(token));
            host.tell(Reply::Tokens(tokens))?;
            if stopped {
                break;
            }
        }
        Ok(())
    }

    /// Keeps what a sequence shares with `text`, if the model can go back there, and feeds all but the last part of
    /// the rest. That part is never empty, since it has to give the first logits.
    fn catch_up(&mut self, sequence: usize, text: &[u32], host: &mut impl Host) -> Result<(), Failure> {
        let shared = self.cached[sequence].iter().zip(&text[..text.len() - 1]).take_while(|(a, b)| a == b).count();
        let kept = self.progress[sequence].resume_at(shared as u32) as usize;
        self.cached[sequence].truncate(kept);
        let mut parts = text[kept..].chunks(self.prompt_part);
        parts.next_back();
        for part in parts {
            self.feed(&[(sequence, part)], 0, 1)?;
            host.tell(Reply::Working)?;
        }
        Ok(())
    }

    /// Appends tokens to some sequences, and returns `outputs` rows for each.
    fn feed(&mut self, parts: &[(usize, &[u32])], outputs: usize, top: usize) -> Result<Output<'_>, Failure> {
        let span = |&(sequence, part): &(usize, &[u32])| Span {
            sequence: sequence as u32,
            position: self.cached[sequence].len() as u32,
            length: part.len() as u32,
            outputs: outputs as u32,
        };
        let spans: Vec<_> = parts.iter().map(span).collect();
        let tokens: Vec<_> = parts.iter().flat_map(|&(_, part)| part).copied().collect();
        let output = self.backend.forward(&Batch { tokens: &tokens, spans: &spans, top: top as u32 })?;
        parts.iter().for_each(|&(sequence, part)| self.cached[sequence].extend(part));
        spans.iter().for_each(|span| self.progress[span.sequence as usize].advance(span));
        Ok(output)
    }
}

/// The next token of each text, or `None` if some row is unusable.
fn pick(output: Output, texts: &[Vec<u32>], sampling: Sampling) -> Option<Vec<u32>> {
    match output {
        Output::Logits(logits) => (logits.chunks(logits.len() / texts.len()).zip(texts))
            .map(|(row, text)| sampling.pick((0..).zip(row.iter().copied()), text))
            .collect(),
        Output::Top(top) => (top.chunks(top.len() / texts.len()).zip(texts))
            .map(|(row, text)| sampling.pick(row.iter().map(|best| (best.token, best.logit)), text))
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use kiln_abi::KernelUse;
    use kiln_abi::guest::Open;
    use kiln_gguf::Format;
    use kiln_model::reference::Reference;
    use kiln_model::seeded::Recipe;
    use kiln_model::{Engine, Family};

    use super::*;

    /// The reference, with a count of the tokens that it was fed.
    struct Counted(Engine<Reference>, usize);

    impl Backend for Counted {
        fn forward(&mut self, batch: &Batch) -> kiln_abi::Result<Output<'_>> {
            self.1 += batch.tokens.len();
            self.0.forward(batch)
        }

        fn kernels(&self) -> Vec<KernelUse> {
            Vec::new()
        }
    }

    impl Host for Vec<Reply> {
        fn tell(&mut self, reply: Reply) -> Result<(), Failure> {
            self.push(reply);
            Ok(())
        }
    }

    fn session() -> Session<Counted> {
        session_of(Family::Llama, u32::MAX)
    }

    fn session_of(family: Family, rewind: u32) -> Session<Counted> {
        let model = Recipe::new(family, Format::F32).generate();
        let model = kiln_abi::Source::Memory(&model);
        let options = kiln_abi::Options { model, context: 64, sequences: 2, threads: 1, gpu: None };
        Session { prompt_part: 3, ..Session::new(Counted(Engine::open(&options).unwrap(), 0), 2, rewind) }
    }

    /// The answer to the last of `prompts`.
    fn answer(session: &mut Session<Counted>, prompts: &[&[u32]], limit: usize) -> Vec<u32> {
        let (prompts, mut replies) = (prompts.iter().map(|prompt| prompt.to_vec()).collect(), Vec::new());
        session.generate(prompts, limit, &[], Sampling::DEFAULT, &mut replies).unwrap();
        replies
            .into_iter()
            .filter_map(|reply| if let Reply::Tokens(mut all) = reply { all.pop() } else { None })
            .collect()
    }

    #[test]
    fn a_next_turn_pays_only_for_its_new_tokens() {
        let (mut chat, first) = (session(), [1, 5, 9, 7, 3, 8, 4]);
        let second = [&first[..], &answer(&mut chat, &[&first], 4), &[20, 21]].concat();
        chat.backend.1 = 0;
        assert_eq!(answer(&mut chat, &[&second], 5), answer(&mut session(), &[&second], 5));
        assert_eq!(chat.backend.1, 3 + 4, "the last token of the answer and two more, then four steps");
        assert_eq!(answer(&mut chat, &[&[1, 5, 6]], 5), answer(&mut session(), &[&[1, 5, 6]], 5));
    }

    #[test]
    fn a_recurrent_model_goes_on_from_its_end_or_starts_again() {
        let session = || session_of(Family::Qwen35, 0);
        let mut chat = session();
        let second = [&[1, 5, 9][..], &answer(&mut chat, &[&[1, 5, 9]], 2), &[20]].concat();
        assert_eq!(answer(&mut chat, &[&second], 1), answer(&mut session(), &[&second], 1));
        assert_eq!(chat.backend.1, second.len(), "no token was fed twice");
        assert_eq!(answer(&mut chat, &[&[1, 5, 6]], 3), answer(&mut session(), &[&[1, 5, 6]], 3));
    }

    #[test]
    fn sequences_in_step_do_not_mix() {
        let together = answer(&mut session(), &[&[1, 5, 9, 7, 3], &[1, 2]], 6);
        assert_eq!(together, answer(&mut session(), &[&[1, 2]], 6));
    }

    #[test]
    fn logits_resume_at_any_row() {
        let logits = |from, step| {
            let mut replies = Vec::new();
            session().logits(&[1, 5, 9, 7], from, step, &mut replies).unwrap();
            replies.into_iter().flat_map(|reply| if let Reply::Logits(_, rows) = reply { rows } else { vec![] })
        };
        let tail: Vec<f32> = logits(0, false).skip(3 * 320).collect();
        assert_eq!(tail.len(), 320);
        assert!(logits(3, false).eq(tail.clone()) && logits(3, true).eq(tail));
    }
}
