// The examples in the menu. A leak scenario starts with arguments that let it end within a minute on one thread.
export const EXAMPLES = {
  Models: {
    "train.rhai": { title: "Handwritten digits" },
    "forecast.rhai": { title: "Forecasting with a GRU" },
    "transformer.rhai": { title: "A small transformer" },
    "vae.rhai": { title: "Variational autoencoder" },
    "cart_pole.rhai": { title: "Policy gradient" },
    "penguins/train.rhai": { title: "Penguins: train and save" },
    "penguins/score.rhai": { title: "Penguins: load and score" },
  },
  "Leaks that were reported elsewhere": {
    "leaks/fit_repeatedly.rhai": { title: "Fitting again and again", words: "samples=1024" },
    "leaks/cnn_in_a_loop.rhai": { title: "A CNN in a loop", words: "samples=640 epochs=1" },
    "leaks/lstm_many_epochs.rhai": { title: "An LSTM for many epochs", words: "samples=500 epochs=40" },
    "leaks/throwaway_layers.rhai": { title: "Throwaway layers", words: "rounds=300" },
  },
};
