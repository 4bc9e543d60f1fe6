//! The three steps in which a secret is replaced.

use std::path::Path;

use anyhow::{Context, ensure};

use crate::Token;

/// Each step is safe once the one before has reached every service, and can be repeated.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub enum Step {
    /// Accept the new one besides the old
    Add,
    /// Use the new one, and still accept the old
    Switch,
    /// Accept only the new one
    Drop,
}

/// The order of the lines does not say which is the new one, so a second file does.
pub fn step_token(file: &Path, step: Step) -> anyhow::Result<()> {
    let (note, name) = (file.with_extension("next"), file.display());
    if step == Step::Drop && !note.exists() {
        return Ok(());
    }
    ensure!(step == Step::Add || note.exists(), "{name} has no new token; take the step add");
    let (old, new) = (Token::load(file)?.lines(), Token::load_or_create(&note)?.expose());
    let others = old.iter().filter(|it| **it != new).cloned();
    let lines: Vec<_> = match step {
        Step::Add if old.contains(&new) => return Ok(()),
        Step::Add => others.chain([new.clone()]).collect(),
        Step::Switch => [new.clone()].into_iter().chain(others).collect(),
        Step::Drop => {
            ensure!(old[0] == new, "{name} still uses its old token; take the step switch");
            vec![new.clone()]
        }
    };
    Token::new(&lines.join("\n"))?.save(file)?;
    if step == Step::Drop {
        std::fs::remove_file(&note).with_context(|| format!("cannot remove {}", note.display()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_can_be_repeated_but_not_skipped() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("token");
        let old = Token::load_or_create(&file).unwrap().expose();
        let after = |step| step_token(&file, step).map(|()| Token::load(&file).unwrap().lines());
        assert!(after(Step::Switch).is_err());
        let new = after(Step::Add).unwrap().remove(1);
        assert!(after(Step::Drop).is_err());
        for (step, lines) in [
            (Step::Add, vec![&*old, &new]),
            (Step::Switch, vec![&new, &old]),
            (Step::Drop, vec![&new]),
        ] {
            assert_eq!(after(step).unwrap(), lines);
            assert_eq!(after(step).unwrap(), lines);
        }
    }
}
