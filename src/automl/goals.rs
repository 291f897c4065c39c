//! Which way the usual measures are better. Any other name is not guessed at, since a wrong guess picks the worst.

use crate::{
    catalog::Network,
    domain::{model::CheckpointChoice, search::Goal},
    progress::Progress,
};

/// These say what the rest of a name is for: `dice_loss` and `top1_error` should fall.
const PENALTIES: [&str; 3] = ["loss", "error", "cost"];
const FALLING: &str = "err mse rmse nrmse mae mape smape wape mase msle rmsle nll crossentropy xent kld kl perplexity \
    ppl bpc bpb wer cer eer fid kid fvd lpips nme mpjpe epe absrel brier ece crps hausdorff chamfer regret latency";
const RISING: &str = "acc accuracy macc aacc map ap ar auc auroc auprc aucpr f1 fscore fbeta precision recall \
    sensitivity specificity iou miou dice mdice jaccard pq r2 mcc kappa pearson spearman bleu sacrebleu rouge rougel \
    meteor cider chrf psnr ssim ndcg mrr hmean pck nds mota idf1 hota reward top1 top5";
/// With one of these the name is about a measure, and may go either way.
const QUALIFIERS: &str = "neg negative minus inv inverse drop gap diff delta gain reduction improvement std var scale \
    weight penalty";
/// After one of these a measure is only a yardstick, as in `time_to_accuracy`.
const LINKS: [&str; 5] = ["to", "per", "until", "for", "vs"];
/// All that may follow a measure. Any other word may be the real subject, as in `dice_distance`.
const NEUTRAL: &str = "score rate value metric mean avg average macro micro weighted balanced overall total all best \
    top at k per class epoch step batch ema pct percent b m s l bbox box mask segm small medium large coco voc full";
const SPLITS: [&str; 7] = ["validation", "valid", "val", "training", "train", "test", "eval"];

impl Goal {
    /// What a metric's name says, if it is that of a usual measure.
    pub fn of(metric: &str) -> Option<Self> {
        let name = metric.to_lowercase().replace("cross_entropy", "xent").replace("per_class_", "");
        let words: Vec<_> = name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let is_in = |word: &str, list: &str| list.split(' ').any(|known| means(word, known));
        let has = |list: &str| words.iter().any(|word| is_in(word, list));
        let is_penalty = |word: &&str| PENALTIES.iter().any(|known| word.ends_with(known) || means(word, known));
        let last = words.iter().rposition(|word| is_penalty(word) || is_in(word, FALLING) || is_in(word, RISING))?;
        let is_neutral = |word: &&str| {
            NEUTRAL.split(' ').any(|known| known == *word || (known.len() > 1 && means(word, known)))
                || SPLITS.contains(word)
                || word.starts_with(|c: char| c.is_ascii_digit())
        };
        // A loss is often followed by the part of the model that it is for, as in `loss_cls`.
        let is_subject = words[last].ends_with("loss") || words[last + 1..].iter().all(is_neutral);
        let is_negated = name.trim_start_matches(['1', ' ']).starts_with('-');
        if !is_subject || is_negated || has(QUALIFIERS) || words[..last].iter().any(|word| LINKS.contains(word)) {
            return None;
        }
        match (has(FALLING), has(RISING)) {
            _ if words.iter().any(is_penalty) => Some(Self::Min),
            (true, false) => Some(Self::Min),
            (false, true) => Some(Self::Max),
            _ => None,
        }
    }

    /// `given` if there is one, or else what the network or the name says.
    pub fn for_metric(metric: &str, given: Option<Self>, network: Option<&Network>) -> Result<Self, String> {
        let main = network.and_then(|network| network.metric.as_ref()).filter(|main| main.name == metric);
        let own = main.map(|main| if main.minimise { Self::Min } else { Self::Max });
        given.or(own).or_else(|| Self::of(metric)).ok_or_else(|| {
            format!("it is not known whether a lower or a higher `{metric}` is better; set `goal` to `min` or `max`")
        })
    }
}

impl CheckpointChoice {
    /// By the model's metric if the job reported it, or else by the network's main one.
    pub fn best_epoch(&self, progress: &Progress, metric: Option<&str>, network: &Network) -> Option<u32> {
        let by = |name: &str, goal| progress.best_epoch(name, Goal::for_metric(name, goal, Some(network)).ok()?);
        let goal = self.goal_for(metric);
        let asked = metric.and_then(|name| by(name, goal)).or_else(|| by(metric_name(metric, network), goal));
        asked.or_else(|| by(&network.metric.as_ref()?.name, None))?.try_into().ok()
    }

    /// Refuses a metric by which no checkpoint could be called the best.
    pub fn check_goal(&self, metric: Option<&str>, network: &Network) -> Result<(), String> {
        let goal = Goal::for_metric(metric_name(metric, network), self.goal_for(metric), Some(network));
        goal.map(drop).map_err(|why| format!("the model's `metric`: {why}"))
    }
}

/// Also after a split's name and before a number, as in `valacc` and `map50`.
fn means(word: &str, known: &str) -> bool {
    let unsplit = SPLITS.iter().filter_map(|split| word.strip_prefix(split));
    let mut rests = unsplit.chain([word]).filter_map(|word| word.strip_prefix(known));
    rests.any(|rest| rest.chars().next().is_none_or(|next| next.is_ascii_digit()))
}

/// The metric that a model's setting stands for. TAO's clients say `kpi` or `map` for the network's main one.
pub(super) fn metric_name<'a>(asked: Option<&'a str>, network: &'a Network) -> &'a str {
    let main = network.metric.as_ref().map(|main| main.name.as_str());
    match asked.filter(|name| !name.trim().is_empty()) {
        None | Some("kpi") => main.unwrap_or("loss"),
        Some("map") => main.unwrap_or("map"),
        Some(name) => name,
    }
}
