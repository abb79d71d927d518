# Ablation: queries carry no predictive description. Relations still use the LLM's phrases.
method: kermit
kermit:
  predicted_text: false
